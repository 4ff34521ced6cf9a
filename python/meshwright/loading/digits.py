"""Takes the rounding out of a tensor's history, so that master weights get a file's own digits.

Only casts are undone after which the values were merely copied, viewed or joined.
"""

from functools import reduce

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from meshwright.loading.history import Step, Value, new_number
from meshwright.loading.replay import maker_of

aten = torch.ops.aten
_COPIES = aten.clone.default, aten._to_copy.default
_JOINS = aten.cat.default, aten.stack.default


def before_rounding(value: Value) -> Value:
    """A value of the same or a wider type, which rounds to `value`."""
    step, dtype = value.step, value.layout.dtype
    if step is None or step.function not in _COPIES + _JOINS:
        return value
    (made,) = step.results
    assert made is not None
    kinds = {each.layout.dtype for each in step.inputs}
    if made.layout.dtype != dtype or not all(_holds(kind, dtype) for kind in kinds):
        return value
    inputs = {each: before_rounding(each) for each in step.inputs}
    if step.function in _COPIES and maker_of(value):
        return inputs[step.args[0]]
    wide = reduce(torch.promote_types, (each.layout.dtype for each in inputs.values()))
    if wide == dtype:
        return value
    memory, args = new_number(), tree_map_only(Value, inputs.__getitem__, step.args)
    function = aten.clone.default if step.function in _COPIES else step.function
    result = Value(memory, _in_type(made.layout, wide), None)
    return Value(memory, _in_type(value.layout, wide), Step(function, args, results=(result,)))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    both_float = wide.is_floating_point and narrow.is_floating_point
    return wide == narrow or (both_float and wide.itemsize > narrow.itemsize)


def _in_type(layout: Tensor, dtype: torch.dtype) -> Tensor:
    count = layout.untyped_storage().nbytes() // layout.itemsize
    memory = torch.empty(count, dtype=dtype, device="meta")
    return memory.as_strided(layout.shape, layout.stride(), layout.storage_offset())
