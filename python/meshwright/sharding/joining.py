"""Puts whole tensors together from the pieces that the ranks have, whatever the layout.

Each rank writes its pieces into zeros, and the ranks add up their bytes. No two have the same
piece, so every bit arrives as it was.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from meshwright.comm import Transport
from meshwright.mesh import Box
from meshwright.ops.memory import long_lived_zeros

Wanted = tuple[torch.Size, torch.dtype, Iterable[tuple[Box, Tensor]]]  # with this rank's pieces

_BUCKET_BYTES = 2**24  # small tensors travel together, up to this size


def join(wanted: Sequence[Wanted], ranks: Transport) -> Iterator[Tensor]:
    """Yields the wholes in order, each in its own memory on the device. Every rank takes all."""
    bucket: list[Wanted] = []
    size = 0
    for each in wanted:
        if bucket and size + _padded_bytes(each) > _BUCKET_BYTES:
            yield from _join_bucket(bucket, ranks)
            bucket, size = [], 0
        bucket.append(each)
        size += _padded_bytes(each)
    yield from _join_bucket(bucket, ranks)


def _padded_bytes(wanted: Wanted) -> int:
    shape, dtype, _ = wanted
    return -(-shape.numel() * dtype.itemsize // 8) * 8


def _join_bucket(bucket: Sequence[Wanted], ranks: Transport) -> list[Tensor]:
    sizes = [_padded_bytes(each) // 8 for each in bucket]
    words = long_lived_zeros((sum(sizes),), torch.int64, ranks.device)  # and so not in the heap
    wholes = []
    for (shape, dtype, pieces), room in zip(bucket, words.split(sizes), strict=True):
        wholes.append(room.view(dtype)[: shape.numel()].view(shape))
        for box, piece in pieces:
            wholes[-1][box] = piece
    ranks.all_reduce(words)
    return wholes if len(wholes) == 1 else [whole.clone() for whole in wholes]
