"""Computes a lazy tensor, or some rows of it, from its history.

Each random step has a seed of its own, so no tensor depends on which others a rank computes.
Plain draws have a seed for each block of rows, so that a rank draws little more than its own rows.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.loading.files import StoredTensor
from meshwright.loading.history import Step, Value, steps_behind

aten = torch.ops.aten
truncated_normal = torch.nn.init._no_grad_trunc_normal_

# These set every element of their first argument, whatever it was, and each by itself.
DRAWS = {aten.normal_.default, aten.uniform_.default, truncated_normal}
FILLS = {aten.zero_.default, aten.fill_.Scalar}
# A row of the result needs the same row of the arguments, and is rounded alike in any company.
_ROW_BY_ROW = {
    aten._to_copy.default,
    aten.clone.default,
    aten.copy_.default,
    aten.div.Tensor,
    aten.div_.Tensor,
    aten.mul.Tensor,
    aten.mul_.Tensor,
}
_UNSET = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_BLOCK = 2**18  # about as many elements are drawn from one seed
_DEEPEST = 8  # a longer chain of steps is replayed whole, where no step runs twice


@contextmanager
def unrecorded() -> Iterator[None]:
    """Within this, torch works as it does outside `lazy_init`, autocast and `torch.device`."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


@dataclass(frozen=True)
class Replay:
    """Call its methods within `unrecorded`."""

    seeds: Mapping[Step, int] = field(default_factory=dict)  # in place of the recorded ones

    def whole(self, value: Value) -> Tensor:
        steps = steps_behind(value)
        last_uses = {each.memory: step for step in steps for each in step.inputs}
        memories: dict[int, torch.UntypedStorage] = {}

        def find(each: Value) -> Tensor:
            if each.memory not in memories:
                memories[each.memory] = torch.UntypedStorage(each.layout.untyped_storage().nbytes())
            return laid_out(memories[each.memory], each.layout)

        for step in steps:
            memories |= self._new_memories(step, *_substitute(step, find))
            for each in step.inputs:
                if last_uses[each.memory] is step and each.memory != value.memory:
                    memories.pop(each.memory, None)
        return find(value)

    def rows(self, value: Value, rows: slice, depth: int = _DEEPEST) -> Tensor:
        """Equals `whole(value)[rows]`, and computes the other rows only where it must."""
        step = maker_of(value)
        if step is None or depth == 0:
            return self.whole(value)[rows]
        function, shape = step.function, value.layout.shape
        if isinstance(function, StoredTensor):
            return function.read((rows,))
        if function in DRAWS | FILLS:
            start = rows.start - rows.start % _block_rows(shape)
            stop = min(shape[0], rows.stop + -rows.stop % _block_rows(shape))
            target = _blank_rows(value, slice(start, stop))
            self._call(step, (target, *step.args[1:]), step.kwargs, start)
            return target[rows.start - start : rows.stop - start]
        if function is aten.stack.default and _dim(step, shape) == 0 and _is_all_lazy(step):
            return torch.stack([self.whole(each) for each in step.args[0][rows]])
        joins_columns = function is aten.cat.default and _dim(step, shape) > 0
        keeps_rows = all(each.layout.shape == shape for each in step.inputs)
        if _is_all_lazy(step) and (joins_columns or (function in _ROW_BY_ROW and keeps_rows)):

            def find(each: Value) -> Tensor:
                return self.rows(each, rows, depth - 1) if each.step else _blank_rows(each, rows)

            return self._call(step, *_substitute(step, find))
        return self.whole(value)[rows]

    def _new_memories(self, step: Step, args: Any, kwargs: Any) -> dict[int, torch.UntypedStorage]:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        taken = {each.untyped_storage().data_ptr() for each in tensors}
        memories = {}
        outputs = tree_leaves(self._call(step, args, kwargs))
        for result, output in zip(step.results, outputs, strict=False):
            if result is None:
                continue
            storage, layout = output.untyped_storage(), result.layout
            as_foretold = (
                output.is_set_to(laid_out(storage, layout)) and output.dtype == layout.dtype
            )
            if not as_foretold or storage.data_ptr() in taken:
                storage = torch.UntypedStorage(layout.untyped_storage().nbytes())
                laid_out(storage, layout).copy_(output)
            taken.add(storage.data_ptr())
            memories[result.memory] = storage
        return memories

    def _call(self, step: Step, args: Any, kwargs: Any, first_row: int = 0) -> Any:
        seed = self.seeds.get(step, step.seed)
        if seed is not None and step.function in DRAWS and args[0].dim():
            length = _block_rows(args[0].shape)
            for number, block in enumerate(args[0].split(length), first_row // length):
                with _seeded(seed, number):
                    step.function(block, *args[1:], **kwargs)
            return args[0]
        with _seeded(seed, 0), _default_dtype(step.default_dtype):
            output = step.function(*args, **kwargs)
        # Ranks must agree even on what a model leaves uninitialised.
        return output.zero_() if getattr(step.function, "overloadpacket", 0) in _UNSET else output


def maker_of(value: Value) -> Step | None:
    """The last step, if `value` is exactly what that returned, and no other view of its memory."""
    step = value.step
    if step is None or not value.fills_memory:
        return None
    made = next(iter(step.results), None) or next(iter(step.inputs), None)
    if made is None or made.memory != value.memory or not made.fills_memory:
        return None
    same = made.layout.shape == value.layout.shape and made.layout.dtype == value.layout.dtype
    return step if same else None


def laid_out(storage: torch.UntypedStorage, layout: Tensor) -> Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def _substitute(step: Step, find: Any) -> Any:
    return tree_map_only(Value, find, (step.args, step.kwargs))


def _is_all_lazy(step: Step) -> bool:
    return not any(isinstance(each, Tensor) for each in tree_leaves((step.args, step.kwargs)))


def _dim(step: Step, shape: torch.Size) -> int:
    """Along which a `cat` or a `stack` joins."""
    return step.args[1] % len(shape) if len(step.args) > 1 else 0


def _block_rows(shape: torch.Size) -> int:
    return max(1, _BLOCK // max(1, math.prod(shape[1:])))


def _blank_rows(value: Value, rows: slice) -> Tensor:
    return torch.empty(rows.stop - rows.start, *value.layout.shape[1:], dtype=value.layout.dtype)


@contextmanager
def _seeded(seed: int | None, block: int) -> Iterator[None]:
    """`manual_seed` keeps 32 bits, and among a large model's blocks two would get the same. This
    sets all 624 words of the Mersenne Twister, which follow three words of bookkeeping."""
    if seed is None:
        yield
        return
    state = torch.Generator().manual_seed(0).get_state()
    words = np.random.default_rng([seed, block]).integers(2**32, size=624, dtype=np.uint64)
    state.numpy().view(np.uint64)[3:627] = words
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
