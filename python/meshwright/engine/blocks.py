"""A model's blocks, which are the units of recomputation, compilation and fp8."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright import hf
from meshwright.engine.stand_ins import standing_in
from meshwright.sharding import as_plain


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists and sequences that have parameters. A model without any
    is one block."""
    return list(dict.fromkeys(_listed_blocks(model))) or [model]


def _listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list or not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from _listed_blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def compile_block(block: nn.Module) -> None:
    block.forward = _Compiled(block, block.forward)


class _Compiled:
    """Unlike a compiled function, this follows its block into a deep copy or a pickle."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._block, self._forward, self._compiled = block, forward, torch.compile(forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with as_plain(self._block.parameters()):
            return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._block, self._forward)


def recompute(block: nn.Module) -> None:
    """Makes `block` keep only its inputs, and run again during backward."""
    block.forward = partial(_run_checkpointed, block, block.forward)


def _run_checkpointed(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if any(map(hf.is_cache, (*args, *kwargs.values()))):
        raise ValueError(
            "recompute=True would fill the key-value cache twice. Pass use_cache=False, or run "
            "the model under torch.no_grad()."
        )

    # checkpoint guards positional tensors against changes in place, and finds their devices.
    def run(*inputs: Any) -> Any:
        keywords = dict(zip(kwargs, inputs[len(args) :], strict=True))
        with hf.without_caches():  # the block may be a whole model
            return forward(*inputs[: len(args)], **keywords)

    if next(block.buffers(), None) is not None:
        run = _replaying_buffers(block, run)
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def _replaying_buffers(block: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """Each call of `run` after the first starts from copies of the buffers that the first found.
    So it computes the same, and running statistics are updated once."""
    before: dict[str, torch.Tensor] = {}

    def replay(*inputs: Any) -> Any:
        if not before:
            before.update({name: buffer.clone() for name, buffer in block.named_buffers()})
            return run(*inputs)
        with standing_in(block, {name: buffer.clone() for name, buffer in before.items()}):
            return run(*inputs)

    return replay
