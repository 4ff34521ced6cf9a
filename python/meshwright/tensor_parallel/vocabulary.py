"""Embeddings and heads of which each rank has a run of the tokens. There are no padding rows."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright.ops import lazy_logits
from meshwright.ops.linear import embedding
from meshwright.ops.native import is_dry_run
from meshwright.tensor_parallel import layers
from meshwright.tensor_parallel.collectives import (
    Group,
    gather_features,
    private_copy,
    sum_over_ranks,
    uncompiled,
)


def can_divide(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding):
        return layers.is_linear(module) and layers.output_dim(module) == 0
    is_plain = module.max_norm is None and not (module.scale_grad_by_freq or module.sparse)
    return is_plain and layers.is_unaltered(module)


class Vocabulary:
    """This rank's run of the tokens, and its ways to the others. It is the loss's `ClassShard`."""

    def __init__(self, runs: Sequence[range], group: Group) -> None:
        self._group, self._own, self._widths = group, runs[group.rank], [*map(len, runs)]
        self.first, self.classes, self.widest = self._own.start, runs[-1].stop, max(self._widths)

    def install(self, layer: nn.Module) -> None:
        if type(layer) is nn.Embedding:
            layer.forward = MethodType(self._embed, layer)  # type: ignore[method-assign]
        elif isinstance(layer, nn.Embedding):
            layers.wrap(layer, self._embed_in_subclass)
        elif "forward" in vars(layer):  # it is fused
            layer.forward = MethodType(self._head, layer)
        else:
            layers.wrap(layer, layers.gathered, self._widths, self._group)

    def gather(self, logits: Tensor) -> Tensor:
        return gather_features(logits, self._widths, self._group)

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self._group.size, *tensor.shape)
        self._group.all_gather(stacked, tensor)
        return stacked

    def sum(self, tensor: Tensor) -> Tensor:
        return sum_over_ranks(private_copy(tensor), self._group)

    @uncompiled
    def look_up(self, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        """`F.embedding` in the whole table, of which `weight` is this rank's part."""
        if not is_dry_run():
            self._check(ids)
        own_ids = ids - self.first
        clamped = own_ids.clamp(0, len(self._own) - 1)
        padding = -1 if padding_idx is None else padding_idx - self.first
        rows = embedding(clamped, weight, padding if 0 <= padding < len(self._own) else None)
        return sum_over_ranks(rows.masked_fill((clamped != own_ids)[..., None], 0), self._group)

    def _check(self, ids: Tensor) -> None:
        outside = (ids < 0) | (ids >= self.classes)
        vocabulary = f"outside the vocabulary of {self.classes} tokens."
        if not ids.is_cpu:
            torch._assert_async(~outside.any(), f"An id is {vocabulary}")
        elif outside.any():
            raise IndexError(f"Id {int(ids[outside][0])} is {vocabulary}")

    def _embed(self, layer: nn.Embedding, input: Tensor) -> Tensor:
        return self.look_up(input, layer.weight, layer.padding_idx)

    @uncompiled
    def _embed_in_subclass(
        self, inner: layers.Method, layer: nn.Embedding, *args: Any, **kwargs: Any
    ) -> Any:
        with _LookingUp(self, layer):
            return inner(layer, *args, **kwargs)

    def _head(self, layer: nn.Linear, input: Tensor) -> Tensor:
        return lazy_logits.head(input, layer.weight, layer.bias, self)


class _LookingUp(TorchFunctionMode):
    """Replaces the look-up alone, so a subclass does to whole rows whatever it did before."""

    def __init__(self, vocabulary: Vocabulary, layer: nn.Embedding) -> None:
        super().__init__()
        self._vocabulary, self._layer = vocabulary, layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._layer.weight:
            return self._vocabulary.look_up(args[0], args[1], self._layer.padding_idx)
        return func(*args, **(kwargs or {}))
