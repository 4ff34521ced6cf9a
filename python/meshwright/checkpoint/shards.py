"""Writes one rank's pieces of tensors, as the safetensors files of torch.distributed.checkpoint.

Such a file has at most one piece of a tensor, so a rank's n-th file takes the n-th piece of each.
"""

import fcntl
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from meshwright.checkpoint.values import name_of_dtype
from meshwright.comm.transport import as_bytes
from meshwright.mesh import Box
from meshwright.ops.memory import long_lived_zeros
from meshwright.sharding.stores import page_out

BLOCK = 2**20  # bytes under one checksum
_FLUSH = 2**24  # bytes that are handed to the disk, or taken from a GPU, at a time
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Pieces = Iterable[tuple[Box, Tensor]]


def in_one_piece(whole: Tensor) -> Pieces:
    return [(tuple(slice(0, size) for size in whole.shape), whole)]


@dataclass(frozen=True)
class Part:
    """What this rank saves of a tensor of `shape`. `cut` gives views of `values`, with boxes."""

    shape: torch.Size
    values: Tensor
    cut: Callable[[Tensor], Pieces] = in_one_piece


def write_shards(folder: Path, rank: int, parts: Mapping[str, Part]) -> dict[str, Any]:
    """Returns, once they are on disk, what the index says of these files and tensors."""
    layers: defaultdict[int, dict[str, tuple[Box, Tensor]]] = defaultdict(dict)
    tensors: dict[str, Any] = {}
    # The widest types come first, so that every piece is aligned.
    for name, part in sorted(parts.items(), key=lambda pair: -pair[1].values.itemsize):
        dtype = name_of_dtype(part.values.dtype)
        tensors[name] = {"shape": list(part.shape), "dtype": dtype, "pieces": []}
        for number, (box, piece) in enumerate(part.cut(part.values)):
            layers[number][name] = box, piece
    files, room = {}, long_lived_zeros((_FLUSH,), torch.uint8, torch.device("cpu")).numpy().data
    for number, layer in layers.items():
        file_name = f"rank-{rank:05d}-{number}.safetensors"
        with (folder / file_name).open("xb", buffering=0) as file:
            writer = _Writer(file, room)
            writer.write(memoryview(_header(layer)))
            for name, (box, piece) in layer.items():
                starts = [each.start for each in box]
                tensors[name]["pieces"].append([file_name, writer.size, starts, list(piece.shape)])
                for data in _bytes_of(piece):
                    writer.write(data)
                page_out([piece])
            writer.finish()
        files[file_name] = {"size": writer.size, "crc32": writer.checksums}
    return {"files": files, "tensors": tensors}


def _header(layer: Mapping[str, tuple[Box, Tensor]]) -> bytes:
    header: dict[str, Any] = {}
    places, end = {}, 0
    for name, (box, piece) in layer.items():
        start, end = end, end + piece.nbytes
        facts = {"dtype": CODES[piece.dtype], "shape": list(piece.shape)}
        header[name] = facts | {"data_offsets": [start, end]}
        places[name] = {"saved_offsets": [each.start for each in box]}
    notes = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
    text = json.dumps({"__metadata__": notes, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(piece: Tensor) -> Iterator[memoryview]:
    for stretch in as_bytes(piece.contiguous()).split(_FLUSH):
        yield stretch.cpu().numpy().data


class _Writer:
    """Collects bytes in an aligned `room`, takes their checksums while they are in the cache, and
    writes them past Linux's page cache. That leaves far more of the processor to training."""

    def __init__(self, file: BinaryIO, room: memoryview) -> None:
        self._file, self._room, self._filled = file, room, 0
        self.size = 0
        self.checksums: list[int] = []

    def write(self, data: memoryview) -> None:
        self.size += len(data)
        while data:
            count = min(len(data), len(self._room) - self._filled)
            self._room[self._filled : self._filled + count], data = data[:count], data[count:]
            self._filled += count
            if self._filled == len(self._room):
                self._flush(os.O_DIRECT)

    def finish(self) -> None:
        self._flush(0)  # the file's end is not aligned
        os.fsync(self._file.fileno())

    def _flush(self, flags: int) -> None:
        data, self._filled = self._room[: self._filled], 0
        self.checksums += [zlib.crc32(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
        with suppress(OSError):  # a file system that has no direct writes
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags)
        while data:
            data = data[self._file.write(data) :]
