"""Memory on the device, on the host and on disk, and the threads that update in the background.

A tensor on disk is a mapping of a file without a name, which ends with the tensor or the process.
So every kernel and every checkpoint reads it as it reads any other, and Linux does the paging.
"""

import ctypes
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from meshwright.ops.memory import Recycler, long_lived_zeros
from meshwright.sharding.placement import Store

SMALLEST_MAPPED = 2**16  # bytes; less stays in the host's ordinary memory

_MADV_DONTNEED, _MADV_DONTFORK, _MADV_POPULATE_WRITE = 4, 10, 23  # from <sys/mman.h>
_CPU = torch.device("cpu")
_libc = ctypes.CDLL(None)


class Stores:
    def __init__(self, device: torch.device, folder: str | None) -> None:
        self._device, self._folder = device, folder
        self.gathered_weights, self.local_gradients = Recycler(), Recycler()
        self._updater = ThreadPoolExecutor(1, "meshwright-update")
        self._reader = ThreadPoolExecutor(1, "meshwright-read")
        self._started: Future[None] | None = None  # done once the latest update has begun

    def zeros(
        self, store: Store, shape: Sequence[int], dtype: torch.dtype, travels: bool = False
    ) -> Tensor:
        """On the host, a tensor that `travels` to and from a GPU is pinned."""
        size = torch.Size(shape).numel()
        if store == "disk" and size * dtype.itemsize >= SMALLEST_MAPPED:
            return self._map(size, dtype).view(shape)
        tensor = long_lived_zeros(tuple(shape), dtype, self._device if store == "device" else _CPU)
        if travels and tensor.is_cpu and self._device.type == "cuda":
            return _pinned(tensor)
        return tensor

    def has_on_disk(self, tensor: Tensor) -> bool:
        return self._folder is not None and tensor.untyped_storage().filename is not None

    def update(self, work: Callable[[], None], on_disk: Sequence[Tensor]) -> Future[None]:
        """Runs `work` after all that came before. Its tensors `on_disk` are read while the one
        before it runs, and are written back while later ones do."""
        previous, started = self._started, Future[None]()
        self._started = started

        def read() -> None:
            if previous is not None:
                previous.result()
            _advise(on_disk, _MADV_POPULATE_WRITE)

        def run() -> None:
            started.set_result(None)
            reading.result()
            work()
            page_out(on_disk)

        reading = self._reader.submit(read)
        return self._updater.submit(run)

    def _map(self, size: int, dtype: torch.dtype) -> Tensor:
        assert self._folder is not None
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # Without this, a full disk would end the process at some later write.
                os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)
                path = f"/proc/self/fd/{file.fileno()}"
                return torch.from_file(path, shared=True, size=size, dtype=dtype, device=_CPU)
        except OSError as error:
            problem = f"Cannot keep optimizer state in offload_dir: {error.strerror}"
            raise OSError(error.errno, problem, self._folder) from error


def page_out(on_disk: Sequence[Tensor]) -> None:
    """Takes the pages from this process. Linux writes them back, and caches them while it can."""
    _advise(on_disk, _MADV_DONTNEED)


def _advise(tensors: Sequence[Tensor], advice: int) -> None:
    # Only a file's mapping keeps its values through such advice.
    for tensor in tensors:
        if tensor.untyped_storage().filename is not None:
            _madvise(tensor, advice)


def _madvise(tensor: Tensor, advice: int) -> None:
    storage = tensor.untyped_storage()
    _libc.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), advice)


def _pinned(tensor: Tensor) -> Tensor:
    """torch's own pinned memory comes in powers of two, which is too wasteful for large tensors."""
    if tensor.untyped_storage().resizable():  # small, and so without pages of its own
        return tensor.pin_memory()
    _madvise(tensor, _MADV_DONTFORK)  # or a data loader's workers would each get a copy
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    unpin = weakref.finalize(
        tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()
    )
    unpin.atexit = False
    return tensor
