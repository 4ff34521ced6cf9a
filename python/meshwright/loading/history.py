"""How a lazy tensor came about: the operations that made and changed it, as plain data.

Each step points to the steps that last wrote what it reads. A step whose result is wholly
overwritten, as a constructor's is by `_init_weights`, has nothing pointing to it, and is dropped.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_numbers = itertools.count()


def new_number() -> int:
    return next(_numbers)


def fills_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor at one moment."""

    memory: int  # the same for tensors that are views of each other
    layout: Tensor  # a meta tensor with its type, shape and strides, on a storage of the right size
    step: "Step | None"  # the last to write that memory. None where the contents do not matter

    @property
    def fills_memory(self) -> bool:
        return fills_storage(self.layout)


@dataclass(frozen=True, eq=False)
class Step:
    """One call, with a `Value` for each lazy tensor and a copy of each ordinary one."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[Value | None, ...] = ()  # None for a result that is an argument, or no tensor
    seed: int | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    number: int = field(default_factory=new_number)

    @property
    def inputs(self) -> list[Value]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Value)]


def steps_behind(value: Value) -> list[Step]:
    """All that `value` depends on, in the order in which they were recorded."""
    found: set[Step] = set()
    waiting = [value]
    while waiting:
        step = waiting.pop().step
        if step is not None and step not in found:
            found.add(step)
            waiting += step.inputs
    return sorted(found, key=lambda step: step.number)
