"""Collectives that autograd sees. The backward of each is its transpose.

torch.compile breaks its graph at each, and so cannot reorder them differently on different ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.ops.native import is_dry_run

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Group(Protocol):
    """What tensor parallelism uses of a `Transport`."""

    rank: int
    size: int
    device: torch.device

    def all_reduce(self, tensor: Tensor) -> None: ...

    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    def reduce_scatter(self, output: Tensor, input: Tensor) -> None: ...


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_Function, torch._disable_dynamo(function))


def private_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@uncompiled
def sum_over_ranks(part: Tensor, group: Group) -> Tensor:
    """Overwrites `part`, which nothing else may read or have saved."""
    if is_dry_run():
        return part
    total: Tensor = _Sum.apply(part.contiguous(), group)
    return total


@uncompiled
def gather_features(part: Tensor, widths: Sequence[int], group: Group) -> Tensor:
    """Joins the ranks' parts along the last dim, in which they have these `widths`."""
    if is_dry_run():
        return F.pad(part, (0, sum(widths) - widths[group.rank]))
    whole: Tensor = _Gather.apply(part, widths, group)
    return whole


def mean_gradient(tensor: Tensor, group: Group) -> Tensor:
    """For a model's input: the identity, whose backward turns the ranks' parts into the gradient
    that one process would see."""
    if is_dry_run():
        return tensor
    same: Tensor = _MeanGradient.apply(tensor, group)
    return same


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        group.all_reduce(part)
        return part.detach()  # no view, so that models may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Autograd hands the same gradient to the residual branch.
        return _Sum.apply(private_copy(gradient), ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        ctx.widths, ctx.group = widths, group
        padded = part.new_empty(group.size, *part.shape[:-1], max(widths))
        padded[group.rank, ..., : widths[group.rank]] = part
        group.all_gather(padded, padded[group.rank])
        return torch.cat([padded[rank, ..., :width] for rank, width in enumerate(widths)], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        widths, group = ctx.widths, ctx.group
        padded = gradient.new_empty(group.size, *gradient.shape[:-1], max(widths))
        for slot, part in zip(padded, gradient.split(widths, -1), strict=True):
            slot[..., : part.shape[-1]] = part
            slot[..., part.shape[-1] :] = 0
        own = torch.empty_like(padded[0])
        group.reduce_scatter(own, padded)
        return own[..., : widths[group.rank]], None, None


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.clone()  # the model may overwrite its input

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient / ctx.group.size, ctx.group), None
