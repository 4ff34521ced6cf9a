"""What autograd saves under ZeRO-3: in place of gathered weights, only where in a chunk they lie.

So releasing a unit frees its memory, and backward gathers it again exactly when it needs it.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from meshwright.sharding.chunk import ShardedChunk
from meshwright.sharding.layout import Slot

Unpack = Callable[[], Tensor]


class Saver:
    """`gathered` gives a chunk's weights, and `places` each parameter's place by its id."""

    def __init__(
        self,
        gathered: Callable[[ShardedChunk], Tensor],
        places: Mapping[int, tuple[ShardedChunk, Slot]],
    ) -> None:
        self._gathered, self._places = gathered, places
        self._chunks: weakref.WeakKeyDictionary[Any, ShardedChunk] = weakref.WeakKeyDictionary()
        self.counts_bytes = False
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()
        self.peak_bytes = self._bytes = 0  # of the other tensors that are saved

    def watch(self, whole: Tensor, chunk: ShardedChunk) -> None:
        self._chunks[whole.untyped_storage()] = chunk

    def hooks(self) -> AbstractContextManager[None]:
        """Other tensors go to the user's own hooks. A checkpoint's stay on top."""
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if outer and (outer[1] is _unpack or _is_checkpoints(outer[0])):
            return nullcontext()
        return saved_tensors_hooks(partial(self._pack, outer), _unpack)

    def _pack(self, outer: Any, tensor: Tensor) -> Unpack:
        if id(tensor) in self._places:
            owner, slot = self._places[id(tensor)]
            return self._note(owner, partial(owner.view, slot=slot), tensor)
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            if (chunk := self._chunks.get(storage)) and tensor.dtype == chunk.kind.dtype:
                size, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
                view = partial(Tensor.as_strided, size=size, stride=stride, storage_offset=offset)
                return self._note(chunk, view, tensor._base)
            if self.counts_bytes and storage not in self._counted:
                self._counted.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        if outer:
            return partial(outer[1], outer[0](tensor))
        # With hooks in place, autograd no longer looks for changes in place itself.
        return partial(_unchanged, tensor.detach(), tensor._version)

    def _note(
        self, chunk: ShardedChunk, view: Callable[[Tensor], Tensor], origin: Tensor | None
    ) -> Unpack:
        parameter = origin if id(origin) in self._places else None
        version = 0 if parameter is None else parameter._version

        def regather() -> Tensor:
            if parameter is not None:
                _unchanged(parameter, version)
            return view(self._gathered(chunk))

        return regather

    def _count(self, change: int) -> None:
        self._bytes += change
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _unpack(packed: Unpack) -> Tensor:
    return packed()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an "
            "inplace operation since the forward pass."
        )
    return tensor


def _is_checkpoints(pack: object) -> bool:
    return getattr(pack, "__module__", "") == "torch.utils.checkpoint"
