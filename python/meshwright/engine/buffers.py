"""Keeps the ranks' buffers alike."""

from collections.abc import Sequence
from itertools import compress
from operator import ne

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from meshwright.comm import Transport
from meshwright.engine.precision import running_norms
from meshwright.mesh import Grid
from meshwright.pipeline import Cut, saved_buffers


def copy_from_first_rank(model: nn.Module, ranks: Transport) -> None:
    """Also moves the buffers to the ranks' device. They keep their type and identity."""
    for buffer in model.buffers():
        buffer.data = buffer.to(ranks.device)
        if ranks.size > 1 and not buffer.is_sparse:
            _broadcast(buffer, ranks)


def copy_from_home_stages(model: nn.Module, cut: Cut, stages: Transport) -> None:
    """Gives every stage the saved buffers as they are on the stage that runs their module."""
    for path, module in model.named_modules():
        for name in saved_buffers(module):
            if not (buffer := module.get_buffer(name)).is_sparse:
                _broadcast(buffer, stages, cut.home_of(f"{path}.{name}"))


class BufferSync:
    """After a step, averages running statistics. Any other saved buffer that a forward pass has
    changed takes the first rank's value, as under DDP."""

    def __init__(self, model: nn.Module, grid: Grid) -> None:
        self._grid = grid
        self._norms = running_norms(model)
        self._others = [
            (module, name)
            for module in model.modules()
            for name in saved_buffers(module)
            if module not in self._norms and not module.get_buffer(name).is_sparse
        ]
        self._marks = self._read_marks()

    def after_step(self) -> None:
        if self._grid.data.size == 1:
            return
        if training := [norm for norm in self._norms if norm.training]:
            _average_statistics(training, self._grid.data)
        if self._others:
            changed = torch.tensor(
                list(map(ne, self._marks, self._read_marks())), dtype=torch.uint8
            )
            self._grid.data_host.all_reduce(changed, "max")
            for module, name in compress(self._others, changed.tolist()):
                _broadcast(module.get_buffer(name), self._grid.data)
            self._marks = self._read_marks()

    def _read_marks(self) -> list[tuple[int, int]]:
        """What changes when a buffer is written to or replaced."""
        buffers = (module.get_buffer(name) for module, name in self._others)
        return [(buffer._version, buffer.data_ptr()) for buffer in buffers]


def _broadcast(buffer: Tensor, ranks: Transport, source: int = 0) -> None:
    buffer.data = buffer.contiguous()
    ranks.broadcast(buffer.data, source)


def _average_statistics(norms: Sequence[_NormBase], ranks: Transport) -> None:
    statistics = [
        norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")
    ]
    total = torch.cat(statistics)
    ranks.all_reduce(total)
    torch._foreach_copy_(statistics, (total / ranks.size).split(list(map(len, statistics))))

    counts: list[Tensor] = [norm.get_buffer("num_batches_tracked") for norm in norms]
    largest = torch.stack(counts)
    ranks.all_reduce(largest, "max")
    torch._foreach_copy_(counts, largest.unbind())
