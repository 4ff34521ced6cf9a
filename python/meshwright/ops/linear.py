"""Linear layers and embeddings whose weight gradients go straight to their destination."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.ops import native
from meshwright.ops.gradients import add_product, destination
from meshwright.ops.matmul import multiply
from meshwright.ops.reference import pull_back


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """`F.linear`. A `transposed` weight is stored [in, out], as in GPT-2."""
    if native.accepts(input, weight, bias):
        dtype = native.autocast_type(weight)
        if native.autocast_type(input) == dtype:
            # The shape is restored outside the function: autograd forbids in-place changes to a
            # view that a custom function returns.
            rows = input.to(dtype).reshape(-1, input.shape[-1])
            out: Tensor = _Linear.apply(rows, weight, bias, transposed)
            return out.view(*input.shape[:-1], -1)
    return F.linear(input, weight.t() if transposed else weight, bias)


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    """`F.embedding`, whose backward touches only the rows that were read."""
    if native.accepts(weight) and type(ids) is Tensor:
        out: Tensor = _Embedding.apply(ids, weight, padding_idx)
        return out
    return F.embedding(ids, weight, padding_idx)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        matrix = weight.to(rows.dtype)
        # A frozen weight needs no input kept.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.weight, ctx.transposed = weight, transposed
        bias = None if bias is None else bias.to(rows.dtype)
        return multiply(rows, matrix if transposed else matrix.t(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias, _ = ctx.needs_input_grad
        differentiable = torch.is_grad_enabled()
        rows_gradient = weight_gradient = None
        if needs_rows:
            matrix = weight.to(gradient.dtype)  # a cast that was kept would double the weights
            product = torch.mm if differentiable else multiply
            rows_gradient = product(gradient, matrix.t() if ctx.transposed else matrix)
        if needs_weight:
            left, right = (rows.t(), gradient) if ctx.transposed else (gradient.t(), rows)
            if differentiable:
                weight_gradient = left @ right
            else:
                weight_gradient = add_product(ctx.weight, left, right)
        return rows_gradient, weight_gradient, gradient.sum(0) if needs_bias else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_idx = weight, padding_idx
        return F.embedding(ids, weight).detach()  # no view, so that models may scale it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = pull_back(
                lambda weight: F.embedding(ids, weight, ctx.padding_idx), [ctx.weight], gradient
            )
            return None, *gradients, None
        rows = ids.reshape(-1)
        values = gradient.reshape(len(rows), ctx.weight.shape[1])
        if ctx.padding_idx is not None:
            values = values.masked_fill((rows == ctx.padding_idx)[:, None], 0)
        target = destination(ctx.weight)
        target.add_rows(rows, values)
        return None, target.result, None
