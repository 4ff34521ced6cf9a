"""`get_policy`: how a model would be divided, for those who want to look without an engine."""

from dataclasses import dataclass, field

from torch import nn

from meshwright import policies
from meshwright.engine.cutting import find_cut, guess_cut
from meshwright.engine.forward import Batch
from meshwright.pipeline import PipelineStageManager


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    pipeline_stage_manager: PipelineStageManager | None = None
    example_batch: Batch | None = None  # as `initialize` takes it


@dataclass(frozen=True, kw_only=True)
class ModelPolicy(policies.Policy):
    """One model's tensor-parallel table, and its layers on this rank's stage."""

    _held: list[nn.Module] = field(repr=False)

    def get_held_layers(self) -> list[nn.Module]:
        """The outermost modules with parameters that this stage holds, in the model's order."""
        return list(self._held)


def get_policy(model: nn.Module, config: ShardConfig | None = None) -> ModelPolicy:
    """Changes nothing, and needs no other rank."""
    config = config or ShardConfig()
    stages, held = config.pipeline_stage_manager, [model]
    if stages is not None:
        cut = find_cut(model, stages, config.example_batch) or guess_cut(model, stages)
        holders = dict(zip(model.parameters(), cut.holders, strict=True))
        called = {name for name, _ in cut.calls}
        here = {name for name, chunk in cut.calls if chunk in stages.chunks}
        names = [name for name in cut.homes if name in here or name not in called]
        layers = [each for each in map(model.get_submodule, names) if list(each.parameters())]
        held = [
            layer
            for layer in layers
            if all(stages.stage in holders[each] for each in layer.parameters())
        ]
    table = policies.find_policy(model)
    return ModelPolicy(regions=table.regions, vocabulary=table.vocabulary, _held=held)
