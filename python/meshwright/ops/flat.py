"""Kernels over contiguous tensors of equal size: scaling, casting, rounding and summing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.ops import native

Factor = float | Tensor | None
"""A number, a 0-dim fp32 tensor on the device (which the host never reads), or None for 1."""


def accumulate(out: Tensor, source: Tensor, factor: Factor = None, add: bool = True) -> None:
    """out = (out if add) + source * factor, in fp32 arithmetic, between any two float types."""
    if isinstance(factor, Tensor):
        native.run("accumulate", out.device, out, source, 1.0, factor, add)
    else:
        native.run(
            "accumulate", out.device, out, source, 1 if factor is None else factor, None, add
        )


def copy_aside(out: Tensor, source: Tensor) -> None:
    """`out.copy_(source)`, for a copy of the same type that nobody reads soon."""
    if source.is_cpu and out.is_cpu and source.is_contiguous() and source.numel() > 1:
        as_bytes = (each.detach().view(-1).view(torch.uint8) for each in (out, source))
        native.run("copy_aside", out.device, *as_bytes)
    else:
        out.copy_(source, non_blocking=True)


def reduce_into(out: Tensor, inputs: Sequence[Tensor], op: str = "sum") -> None:
    """Combines `inputs` in order by "sum", "max" or "min". `out` may be one of them."""
    native.run("reduce", out.device, out, list(inputs), op)


def round_stochastically(out: Tensor, source: Tensor, number: int, offset: int, step: int) -> None:
    """Rounds fp32 `source`, which starts at `offset` of the tensor called `number`, into `out`."""
    native.run("round", out.device, out, source, number, offset, step)


def sum_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of fp32 tensors, in fp64. Not finite if any element is not."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    native.run("sum_squares", device, list(tensors), total)
    return total
