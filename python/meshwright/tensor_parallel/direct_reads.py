"""Finds code that reads a layer's weight without calling the layer.

`F.linear(hidden, self.embed_tokens.weight)` would see one rank's tokens, and raise no error.
"""

import dis
import inspect
from functools import cache
from types import FunctionType

from torch import nn

_SAME_ON_ALL_RANKS = "dtype", "device", "requires_grad"
_ACCESSORS = "get_input_embeddings", "get_output_embeddings"


def find_reader(model: nn.Module, layers: list[nn.Module]) -> str | None:
    """The name of a class in `model` whose forward seems to read the weight of one of `layers`."""
    names = {
        name for each in model.modules() for name, child in each._modules.items() if child in layers
    }
    names.update(_ACCESSORS)
    kinds = dict.fromkeys(map(type, model.modules()))
    return next((kind.__name__ for kind in kinds if names & _weights_read(kind)), None)


@cache
def _weights_read(kind: type[nn.Module]) -> set[str]:
    """Each `name` of a `name.weight` or `name().weight` in `forward` and the methods it calls."""
    found: set[str] = set()
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        method = inspect.unwrap(getattr(kind, waiting.pop(), None))  # type: ignore[arg-type]
        if not isinstance(method, FunctionType):
            continue
        steps = dis.get_instructions(method)
        loads = [str(step.argval) for step in steps if step.opname.startswith("LOAD_")]
        for owner, name, following in zip(loads, loads[1:], [*loads[2:], ""], strict=False):
            if name == "weight" and following not in _SAME_ON_ALL_RANKS:
                found.add(owner)
        waiting += set(loads) - seen
        seen.update(loads)
    return found
