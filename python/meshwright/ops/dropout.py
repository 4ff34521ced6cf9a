"""Dropout on the CPU that keeps a seed in place of a mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.ops import native
from meshwright.ops.randomness import draw_seed


def dropout(input: Tensor, probability: float) -> Tensor:
    """`F.dropout` in training mode, with other random numbers."""
    if not (0 < probability < 1 and native.accepts(input, cpu_only=True)):
        return F.dropout(input, probability)
    out: Tensor = _Dropout.apply(input, probability, draw_seed())
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, probability: float, seed: int) -> Tensor:
        ctx.settings = probability, seed
        out = input.new_empty(input.shape)
        native.run("dropout", out.device, out, input.contiguous(), probability, seed)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.apply(gradient, *ctx.settings), None, None
