"""Finds an example for a pipeline's dry run, and has all ranks agree on the cut."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from meshwright import hf, pipeline
from meshwright.comm import Transport, gather_json
from meshwright.engine.blocks import find_blocks
from meshwright.engine.checks import gather_or_refuse
from meshwright.engine.forward import Batch
from meshwright.engine.precision import cast_floats
from meshwright.errors import UnsupportedError
from meshwright.pipeline import Cut, PipelineStageManager

_EXAMPLE_TOKENS = 32


def find_cut(model: nn.Module, stages: PipelineStageManager, example: Batch | None) -> Cut | None:
    """Without an `example` of the model's inputs, it makes one up if it can."""
    cut = partial(pipeline.cut_model, model, find_blocks(model), stages)
    if example is not None:
        return cut(partial(_call, model, example, stages.mesh.device))
    try:
        generator = torch.Generator().manual_seed(0)
        made_up = hf.example_batch(model, generator, rows=1, length=_EXAMPLE_TOKENS)
        return None if made_up is None else cut(partial(_call, model, made_up, stages.mesh.device))
    except UnsupportedError:
        raise
    except Exception:  # the model takes other inputs than its kind usually does
        return None


def guess_cut(model: nn.Module, stages: PipelineStageManager) -> Cut:
    return pipeline.cut_model(model, find_blocks(model), stages, None)


def agree_on_cut(
    model: nn.Module, stages: PipelineStageManager, example: Batch | None, host: Transport
) -> Cut | None:
    """What the first rank that has an example finds. Every rank calls it."""
    have_one = gather_json(host, example is not None)
    finder = have_one.index(True) if any(have_one) else 0

    def find() -> dict[str, Any] | None:
        cut = find_cut(model, stages, example) if host.rank == finder else None
        return asdict(cut) if cut else None

    found = gather_or_refuse(host, find)[finder]
    return found and Cut(**found)


def _call(model: nn.Module, inputs: Batch, device: torch.device) -> Any:
    """In a dry run, which takes the hooks off again."""
    hf.control_caches(model)
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    inputs = cast_floats(
        tree_map_only(Tensor, lambda each: each.to(device, copy=True), dict(inputs)),
        next(dtypes, torch.float32),
    )
    with hf.without_caches(), torch.enable_grad():
        return model(**inputs)
