"""Two streams of random numbers: a common one for replicated activations, and each rank's own for
the heads and features that it alone computes.

The own stream is seeded from the common one at each entry, so recomputation replays both.
"""

import torch
from torch import Tensor, nn

from meshwright.ops.native import is_dry_run
from meshwright.ops.randomness import draw_seed
from meshwright.tensor_parallel.collectives import Group, uncompiled


class Streams:
    """Switches torch's generators from the common stream to this rank's own, and back."""

    def __init__(self, group: Group) -> None:
        self._rank = group.rank
        self._gpu = group.device.index if group.device.type == "cuda" else None
        self._own_seed: int | None = None
        self._common_states: list[Tensor] = []

    @uncompiled
    def enter(self) -> None:
        if not self._inside() and not is_dry_run():
            self._own_seed = draw_seed() + self._rank
            self._common_states = [each.get_state() for each in self._generators()]
            for generator in self._generators():
                generator.manual_seed(self._own_seed)

    @uncompiled
    def leave(self) -> None:
        if self._inside():
            for generator, state in zip(self._generators(), self._common_states, strict=True):
                generator.set_state(state)

    def recover(self, *_: object) -> None:
        """A hook before the model's forward, whose last call may have raised within a region."""
        self.leave()

    def _inside(self) -> bool:
        """Asks the generator: recomputation may stop within a region, and then puts it back."""
        return torch.default_generator.initial_seed() == self._own_seed

    def _generators(self) -> list[torch.Generator]:
        gpus = [] if self._gpu is None else [torch.cuda.default_generators[self._gpu]]
        return [torch.default_generator, *gpus]


def shows_dropout(module: nn.Module) -> bool:
    """Whether `module` may draw random numbers, as far as its settings tell. They tell only in
    transformers' code."""
    if not type(module).__module__.startswith("transformers."):
        return True
    holders = [*module.modules(), *filter(None, [getattr(module, "config", None)])]
    return any(
        isinstance(value, float) and value > 0 and (name == "p" or "drop" in name)
        for holder in holders
        for name, value in vars(holder).items()
    )
