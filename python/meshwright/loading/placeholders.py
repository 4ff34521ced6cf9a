"""The tensors that stand for lazy ones: a single NaN, repeated with strides of 0.

What a placeholder stands for is noted on its storage. That alone survives `nn.Parameter(tensor)`,
`tensor.data` and `parameter.data = tensor`, none of which a torch mode can follow.
"""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from meshwright.errors import UnsupportedError
from meshwright.loading.history import Step, Value, new_number

WHAT_WORKS = (
    "Make the change inside `with meshwright.lazy_init():`, which records it, or build the model "
    "without a lazy start."
)
_NOTE = "_meshwright_view"
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Memory:
    """A storage that was never allocated."""

    step: Step | None = None  # the last to write it
    number: int = field(default_factory=new_number)


@dataclass(frozen=True, eq=False)
class View:
    memory: Memory
    layout: Tensor  # on the meta device

    @property
    def value(self) -> Value:
        return Value(self.memory.number, self.layout, self.memory.step)

    @property
    def blank(self) -> Value:
        return Value(self.memory.number, self.layout, None)


def placeholder(view: View) -> Tensor:
    dtype, shape = view.layout.dtype, view.layout.shape
    storage = torch.tensor(_pattern(dtype), dtype=torch.uint8, device="cpu").untyped_storage()
    setattr(storage, _NOTE, view)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, [0] * len(shape))


def noted_view(tensor: object) -> View | None:
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    if not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), _NOTE, None)


def view_of(tensor: Tensor) -> View | None:
    """What `tensor` stands for, or None if it is ordinary. Refuses one changed unrecorded."""
    if (view := noted_view(tensor)) is None:
        return None
    layout = view.layout
    stored = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    found = (tensor.shape, tensor.dtype, stored.tolist())
    if found != (layout.shape, layout.dtype, _pattern(layout.dtype)):
        raise UnsupportedError(
            f"A lazy tensor of shape {list(layout.shape)} was written to, sliced or reshaped while "
            f"it had no values, so the change would be lost. {WHAT_WORKS}"
        )
    return view


@cache
def _pattern(dtype: torch.dtype) -> list[int]:
    """The bytes of a placeholder. The NaN is a signalling one, which even arithmetic changes."""
    if not dtype.is_floating_point or dtype.itemsize not in _BITS:
        return [0x7F] * dtype.itemsize
    infinity = torch.full((1,), torch.inf, dtype=dtype, device="cpu")
    return (infinity.view(_BITS[dtype.itemsize]) + 1).view(torch.uint8).tolist()
