"""Runs a model for its structure alone: without its weights, and leaving no mark on it.

Unlike meta tensors, constants have values, so code that reads one back or selects by one runs.
Large results are constants too: one element each, expanded, so they cost neither time nor memory.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.ops import native

_VALUE = 0.01
_LARGE = 2**14  # elements, from which working out an operation's shape is cheaper than running it

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1, _aten._grouped_mm: 0}
_ELEMENTWISE_COST = 8  # in the time of one multiply-add of a matrix product


@contextmanager
def without_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this, parameters are constants and buffers are copies. Afterwards the modules'
    attributes and the random state are as they were."""
    with native.dry_run(), ExitStack() as stack:
        for module in model.modules():
            tables = [each for each in vars(module).values() if type(each) in (dict, OrderedDict)]
            for table in (vars(module), *tables):
                stack.callback(_restore, table, copy.copy(table))
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            module._buffers.update({name: each.to(device, copy=True) for name, each in buffers})
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = _constant(parameter, device)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def run_cheaply(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Results of the right shapes, for an operation on values that mean nothing."""
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    written = written_by(operator, args, kwargs)
    if len(written) == 1 and operator._schema.returns and is_inexact(written[0]):
        return written[0]
    if operator.overloadpacket is _aten._grouped_mm:  # whose shape function takes bf16 alone
        return args[0].new_full((), _VALUE).expand(*args[0].shape[:-1], args[1].shape[-1])
    if operator.is_view:
        with suppress(RuntimeError):  # a few views need true strides
            return operator(*args, **kwargs)
    elif not written and any(each.numel() >= _LARGE and is_inexact(each) for each in inputs):
        with suppress(RuntimeError):  # no shape function, or the shape depends on the values
            on_meta = tree_map_only(Tensor, _meta, (args, kwargs))
            shapes = operator(*on_meta[0], **on_meta[1] | _moved(kwargs, "meta"))
            if all(map(is_inexact, tree_leaves(shapes))):
                device = kwargs.get("device") or max(inputs, key=Tensor.numel).device
                return tree_map_only(Tensor, lambda each: _constant(each, device), shapes)
    args, kwargs = tree_map_only(Tensor, _with_true_strides, (args, kwargs))
    return operator(*args, **kwargs)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in declared if each.is_write]
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]


def cost_of(operator: Any, args: Sequence[Any], outputs: Sequence[Tensor]) -> int:
    """About how many multiply-adds the operation takes."""
    if operator.is_view or not outputs:
        return 0
    each_element = _ELEMENTWISE_COST
    if operator.overloadpacket in _PRODUCTS:
        each_element = args[_PRODUCTS[operator.overloadpacket]].shape[-1]
    elif operator.overloadpacket is _aten.convolution:
        each_element = args[1].shape[1:].numel()
    elif "scaled_dot_product" in operator.name():
        each_element = 2 * args[1].shape[-2]
    elif not operator.name().startswith("aten::"):  # such as transformers' own grouped product
        each_element = args[0].shape[-1] if isinstance(args[0], Tensor) and args[0].dim() else 1
    return outputs[0].numel() * each_element


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    table.clear()
    table.update(before)


def _constant(like: Tensor, device: torch.device) -> Tensor:
    return torch.full((), _VALUE, dtype=like.dtype, device=device).expand(like.shape)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _moved(kwargs: dict[str, Any], device: str) -> dict[str, Any]:
    return {"device": torch.device(device)} if "device" in kwargs else {}


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _with_true_strides(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if 0 in tensor.stride() else tensor
