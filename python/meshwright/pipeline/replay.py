"""Runs one chunk of a model by running the model's own `forward`.

Every stage calls the whole model on the whole micro-batch. The units of earlier chunks do not run:
each returns what it returned there, from a *tape*. The chunk's own units run, and are added to the
tape. After the last of them an exception leaves the model, and the tape goes to the next chunk.

So masks, positions and whatever else the glue computes are simply computed again, and tuples,
encoder states and router logits need no special case. The tape keeps only the tensors that later
code reads. For the others it has a shape, and the model gets NaNs, so that a wrong route cannot
pass unnoticed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from meshwright import hf
from meshwright.errors import UnsupportedError
from meshwright.ops import lazy_logits
from meshwright.ops.memory import placeholder
from meshwright.ops.randomness import derive_seed, reseed_all
from meshwright.pipeline import units
from meshwright.pipeline.post import Form
from meshwright.pipeline.routes import Route
from meshwright.pipeline.trace import PLAIN_VALUES, Call, Output

Result = TypeVar("Result")


class PathError(UnsupportedError):
    """The model has not done what it did in its dry run."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"A pipeline needs micro-batches with the same keys and flags to take the same path "
            f"through the model, but this one {difference}. Mark such micro-batches by a key or a "
            "boolean argument of their own, or use pp=1."
        )


@dataclass
class Tape:
    leaves: list[list[Any]] = field(default_factory=list)  # as JSON, for each call so far
    tensors: dict[Output, Tensor] = field(default_factory=dict)


class _ChunkEnded(BaseException):
    """Not an `Exception`, so that no model catches it."""


class Replay:
    """One chunk's forward pass. `seed` is the micro-batch's, and the same on all stages."""

    def __init__(
        self, route: Route, chunk: int, tape: Tape, seed: int, device: torch.device
    ) -> None:
        self._route, self._seed, self._device = route, seed, device
        self._start, self._stop = route.starts[chunk : chunk + 2]
        self._is_last = chunk == len(route.starts) - 2
        self._given, self._index = tape, 0
        kept = {key: each for key, each in tape.tensors.items() if self._is_read_later(key)}
        self.tape = Tape(list(tape.leaves), kept)
        self._versions = {key: each._version for key, each in kept.items()}

    def run(self, forward: Callable[[], Result]) -> Result | None:
        """What `forward` returns, if this is the last chunk. Otherwise `tape` is the result."""
        if self._start == self._stop and not self._is_last:
            return None
        reseed_all(self._seed, self._device)
        try:
            with units.intercepting(self._route.watched, self._handle):
                result = forward()
        except _ChunkEnded:
            for key, version in self._versions.items():
                if self.tape.tensors[key]._version != version:
                    name = self._route.calls[key.call].name
                    raise PathError(f"changes an output of {name} in place") from None
            return None
        if self._index < self._stop:
            raise PathError(f"ends before calling {self._route.calls[self._index].name}")
        return result

    def _handle(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls = self._route.calls
        if self._index == len(calls):
            raise PathError(f"calls a {type(unit).__name__} after the last layer")
        call = calls[self._index]
        if call.unit is not unit:
            raise PathError(f"calls a {type(unit).__name__} in place of {call.name}")
        if self._index < self._start:
            result = self._replay(call, args, kwargs)
        elif self._is_last:
            result = units.call(unit, args, kwargs)
        else:
            result = self._record(call, args, kwargs)
        self._index += 1
        if self._index == self._stop and not self._is_last:
            raise _ChunkEnded
        # Glue then draws the same random numbers on every stage, whichever units have really run.
        reseed_all(derive_seed(self._seed, self._index), self._device)
        return result

    def _record(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        containers = [stash.container(args, kwargs) for stash in call.stashes]
        places = list(zip(call.stashes, containers, map(len, containers), strict=True))
        captured = _captured_count()
        result = units.call(call.unit, args, kwargs)
        leaves, structure = tree_flatten((result, [stash.read(*at) for stash, *at in places]))
        recorded = any(isinstance(stash.place, str) for stash in call.stashes)
        if structure != call.structure or (_captured_count() > captured and not recorded):
            raise PathError(f"gets other outputs from {call.name}")
        for number, leaf in enumerate(leaves):
            if self._is_read_later(key := Output(self._index, number)):
                leaf = leaf.materialise() if isinstance(leaf, lazy_logits.LazyLogits) else leaf
                self.tape.tensors[key] = leaf.clone() if key in self._route.overwritten else leaf
                self._versions[key] = self.tape.tensors[key]._version
        self.tape.leaves.append(list(map(_describe, leaves)))
        return result

    def _replay(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = list(self._given.leaves[self._index])
        for number, leaf in enumerate(leaves):
            if number in call.arguments:
                leaves[number] = (*args, *kwargs.values())[call.arguments[number]]
            elif isinstance(leaf, list | Form):
                leaves[number] = self._tensor(Output(self._index, number), Form(*leaf))
        assert call.structure is not None
        result, stashed = tree_unflatten(leaves, call.structure)
        for stash, values in zip(call.stashes, stashed, strict=True):
            container = stash.container(args, kwargs)
            stash.write(container, len(container), values)
        return result

    def _tensor(self, key: Output, form: Form) -> Tensor:
        tensor, needs_memory = self._given.tensors.get(key), key in self._route.overwritten
        if tensor is None:
            tensor = self._missing(self._route.calls[key.call], getattr(torch, form.dtype))
            needs_memory |= form.order != sorted(form.order)
        return form.empty(self._device).copy_(tensor) if needs_memory else tensor.expand(form.shape)

    def _missing(self, call: Call, dtype: torch.dtype) -> Tensor:
        """A NaN, to which no gradient may come."""

        def refuse(_: Tensor) -> None:
            raise PathError(f"has a loss that reads an unexpected output of {call.name}")

        nan = placeholder((), dtype, self._device).clone()
        if torch.is_grad_enabled() and nan.is_floating_point():
            nan.requires_grad_().register_hook(refuse)
        return nan

    def _is_read_later(self, key: Output) -> bool:
        return not self._is_last and self._route.last_reads.get(key, -1) >= self._stop


def _describe(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        with torch._C.DisableTorchFunctionSubclass():  # lazy logits stay lazy
            return Form.of(leaf)
    return leaf if isinstance(leaf, PLAIN_VALUES) else None


def _captured_count() -> int:
    return sum(map(len, hf.captured_outputs().values()))
