"""Checks a checkpoint's bytes, and reads any box of its tensors from the pieces that have it."""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter, mul
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint.manifest import INDEX, damaged, read_manifest
from meshwright.checkpoint.values import dtype_named
from meshwright.comm.transport import as_bytes
from meshwright.mesh import Box


@dataclass(frozen=True)
class Stored:
    """A whole saved tensor. A piece is a file, an offset, and the starts and sizes of a box."""

    shape: torch.Size
    dtype: torch.dtype
    folder: Path
    pieces: Sequence[tuple[str, int, list[int], list[int]]]

    def read(self, box: Box, out: Tensor) -> None:
        for name, offset, starts, sizes in self.pieces:
            common = [
                range(max(wanted.start, start), min(wanted.stop, start + size))
                for wanted, start, size in zip(box, starts, sizes, strict=True)
            ]
            if all(common):
                target = out
                for dim, (each, wanted) in enumerate(zip(common, box, strict=True)):
                    target = target.narrow(dim, each.start - wanted.start, len(each))
                strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
                skipped = [each.start - start for each, start in zip(common, starts, strict=True)]
                first = offset + sum(map(mul, skipped, strides)) * self.dtype.itemsize
                self._read_strided(self.folder / name, first, strides, target)

    def _read_strided(self, path: Path, offset: int, strides: list[int], out: Tensor) -> None:
        span = 1 + sum(map(mul, (size - 1 for size in out.shape), strides))
        if span == out.numel() and out.is_cpu and out.is_contiguous() and out.dtype == self.dtype:
            _read_into(path, offset, out)
        else:
            values = torch.empty(span, dtype=self.dtype, device="cpu")
            _read_into(path, offset, values)
            out.copy_(values.as_strided(out.shape, strides))


Source = Stored | Tensor


def fill(out: Tensor, source: Source, box: Box) -> None:
    """Copies that box of a whole tensor into `out`."""
    if isinstance(source, Stored):
        source.read(box, out)
    else:
        out.copy_(source[box])


class Checkpoint:
    """Opening it checks all but the shards' contents, which `verify` does."""

    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = read_manifest(folder)
        manifest.check_sizes(folder)
        self._shards = shards = folder / manifest.shards
        text = (shards / INDEX).read_bytes()
        if zlib.crc32(text) != manifest.index_crc32:
            raise damaged(shards / INDEX, "does not match its checksum")
        self._index = index = json.loads(text)
        self.notes: dict[str, dict[str, Any]] = index["notes"]
        self.tensors: dict[str, Stored] = {}
        for name, facts in index["tensors"].items():
            if any(file not in manifest.sizes for file, *_ in facts["pieces"]):
                raise damaged(shards / INDEX, "names files outside its folder")
            shape, dtype = torch.Size(facts["shape"]), dtype_named(facts["dtype"])
            self.tensors[name] = Stored(shape, dtype, shards, facts["pieces"])

    def verify(self, rank: int, ranks: int) -> None:
        """Checks this rank's even share of all bytes. On the layout that saved them, those are
        about the ones that it reads next."""
        size, checksums = self._index["block"], self._index["crc32"]
        blocks = [(name, *each) for name in checksums for each in enumerate(checksums[name])]
        share = blocks[len(blocks) * rank // ranks : len(blocks) * (rank + 1) // ranks]
        room = memoryview(bytearray(size))
        for name, wanted in groupby(share, itemgetter(0)):
            with (self._shards / name).open("rb") as file:
                for _, number, checksum in wanted:
                    start = file.seek(number * size)
                    if zlib.crc32(room[: file.readinto(room)]) != checksum:
                        problem = f"does not match its checksum in the block from byte {start}"
                        raise damaged(self._shards / name, problem)


def _read_into(path: Path, offset: int, out: Tensor) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(as_bytes(out).numpy().data) != out.nbytes:
            raise OSError(f"{path} has shrunk since it was checked")
