"""The whole model's state, under its own names, in and out of the chunks.

The model's own `state_dict` and `load_state_dict` do the work, on full-precision copies that stand
in for its parameters.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import hf
from meshwright.comm import Transport, gather_json
from meshwright.engine.stand_ins import standing_in
from meshwright.engine.values import first_ranks_values
from meshwright.errors import CommunicationError, UnsupportedError
from meshwright.mesh import Grid
from meshwright.sharding import Parameters


def full_state_dict(model: nn.Module, values: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    with _on_copies(model, values):
        return model.state_dict()


def load_state_dict(
    model: nn.Module, parameters: Parameters, grid: Grid, state: Mapping[str, Any], strict: bool
) -> Any:
    """Changes nothing unless all of `state` fits."""
    # A safetensors file has only one of the names of a tied parameter.
    names = list(model.named_parameters(remove_duplicate=False))
    given = {parameter: state[name] for name, parameter in names if name in state}
    tied = {name: given[parameter] for name, parameter in names if parameter in given}
    with _on_copies(model, parameters.gather()) as copies:
        mismatches = model.load_state_dict({**tied, **state}, strict)
    parameters.load(first_ranks_values(copies, grid))
    with torch.no_grad():
        for buffer in model.buffers():
            buffer.copy_(copies[buffer])
    return mismatches


def save_pretrained(
    model: nn.Module, parameters: Parameters, folder: Path, host: Transport
) -> None:
    """The first rank writes. All return once it is done, and all raise if it fails."""
    if not hasattr(model, "save_pretrained"):
        raise UnsupportedError(
            f"save_pretrained needs a transformers model, and {type(model).__name__} is none. "
            "Save engine.full_state_dict() with torch.save or safetensors."
        )
    state, runs, writes = model.state_dict(keep_vars=True), parameters.runs(), host.rank == 0
    entries = {
        name: (share.shape, parameters.precise_type(each))
        if (share := parameters.shares.get(each))
        else (each.shape, each.dtype)
        for name, each in state.items()
    }

    def fetch(name: str) -> Tensor | None:
        if (tensor := state[name]) not in parameters.shares:
            return tensor.detach().cpu()
        return parameters.join(runs, {tensor: entries[name][1]}, keep=writes).get(tensor)

    failure = None
    try:
        hf.export(model, folder, entries, fetch, writes)
    except CommunicationError:
        raise
    except Exception as error:
        failure = error
    if message := gather_json(host, failure and f"{type(failure).__name__}: {failure}")[0]:
        raise OSError(f"Could not save the model in {folder}: {message}") from failure


@contextmanager
def _on_copies(model: nn.Module, values: Mapping[Tensor, Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Within this, the model has `values` for its parameters, and copies of its buffers."""
    copies: dict[Tensor, Tensor] = {
        parameter: nn.Parameter(value, parameter.requires_grad)
        for parameter, value in values.items()
    }
    copies |= {buffer: buffer.to("cpu", copy=True) for buffer in model.buffers()}
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    with standing_in(model, {name: copies[tensor] for name, tensor in named}):
        yield copies
