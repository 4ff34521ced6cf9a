"""The tensors in a safetensors or a .bin file, to be read in part and later.

A file is mapped for one read at a time, so none of its pages stay resident.
"""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from meshwright.errors import UnsupportedError
from meshwright.mesh.shares import Box

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class StoredTensor:
    """Its `repr` is the same wherever a copy of the file lies."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    digest: str  # of the file's size and samples of its bytes
    path: Path = field(repr=False)
    stamp: tuple[int, int] = field(repr=False)

    def __call__(self) -> Tensor:
        return self.read(())

    def read(self, box: Box) -> Tensor:
        with _explained(self.path):
            if _stamp(self.path) != self.stamp:
                raise OSError("it has changed since from_pretrained")
            mapped = _map(self.path, self.name)[self.name]
            return mapped[box].clone(memory_format=torch.contiguous_format)


def stored_tensors(path: Path) -> list[StoredTensor]:
    """Refuses a file that is missing, truncated or no file of weights."""
    with _explained(path):
        place = _digest(path), path.absolute(), _stamp(path)
        return [
            StoredTensor(name, tensor.shape, tensor.dtype, *place)
            for name, tensor in _map(path).items()
        ]


def _map(path: Path, name: str | None = None) -> dict[str, Tensor]:
    """Tensors that lie in the file's pages: all, or at least the named one."""
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, framework="pt") as file:
            return {each: file.get_tensor(each) for each in ([name] if name else file.keys())}
    if not zipfile.is_zipfile(path):
        raise ValueError(
            "it is damaged, or in the format before torch 1.6, which cannot be read in parts "
            "(transformers' own from_pretrained and save_pretrained convert that)"
        )
    loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {key: value.detach() for key, value in loaded.items() if isinstance(value, Tensor)}


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """safetensors, pickle and torch each raise types of their own."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UnsupportedError(
            f"Cannot read the weights in {path}: {reason}. Download or copy the model again, and "
            "leave its files as they are until initialize has returned."
        ) from error
