"""Learns from a dry run which units a model calls, in which order, and what flows between them.

Each storage carries the set of *sources* that its values stem from. An operation passes its inputs'
sources on to its outputs. A unit's call takes in the sources that it reads, and gives out new ones.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from meshwright import hf
from meshwright.errors import UnsupportedError
from meshwright.pipeline import dry_run, units
from meshwright.pipeline.units import Stash

PLAIN_VALUES = type(None), bool, int, float, str  # what can be sent besides tensors


class Output(NamedTuple):
    """One of the leaves that a call returns or stashes."""

    call: int
    leaf: int


@dataclass(frozen=True)
class Inside:
    """Any other tensor that a call has made or changed. It cannot be sent."""

    call: int


Source = Output | Inside | int  # or a parameter, by its number


@dataclass
class Call:
    unit: nn.Module
    name: str
    reads: set[Source] = field(default_factory=set)
    cost: int = 1
    stashes: list[Stash] = field(default_factory=list)
    structure: TreeSpec | None = None  # of its result and its stashes' new values
    sizes: list[int] = field(default_factory=list)  # of each leaf, in elements
    arguments: dict[int, int] = field(default_factory=dict)  # leaves that are one of its arguments
    obstacle: str | None = None  # why no later stage can replay it


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    results: set[Source] = field(default_factory=set)  # what the model's outputs need
    steering: set[Source] = field(default_factory=set)  # what decides the glue's path or indexes
    overwritten: set[Output] = field(default_factory=set)  # what is later changed in place

    def last_reads(self) -> dict[Source, int]:
        """The last call that needs each source. The model's end counts as one more call."""
        found = {source: index for index, call in enumerate(self.calls) for source in call.reads}
        return found | dict.fromkeys(self.results | self.steering, len(self.calls))


def trace(
    model: nn.Module, names: Mapping[nn.Module, str], run: Callable[[], Any], device: torch.device
) -> Trace:
    """`run` calls the model and returns its outputs. `names` has its units."""
    with dry_run.without_weights(model, device):
        before = _counters(model)
        found = _Tracer(names).run(model, run)
        called = tuple(f"{call.name}." for call in found.calls)
        after = _counters(model)
        if _changes(before, after, called):  # a cache, perhaps, which is filled only once
            _Tracer(names).run(model, run)
            if changed := _changes(after, _counters(model), called):
                raise UnsupportedError(
                    f"The model changes {changed[0]} between its layers, in code that every stage "
                    "of a pipeline runs. Move that into a layer, or use pp=1."
                )
    return found


class _Tracer(TorchDispatchMode):
    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.trace, self._names = Trace(), names
        self._sources: weakref.WeakKeyDictionary[Any, set[Source]] = weakref.WeakKeyDictionary()
        self._outputs: weakref.WeakKeyDictionary[Any, set[Output]] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parameters: dict[Any, str] = {}
        self._running: Call | None = None
        self._checkpoint: object = None

    def run(self, model: nn.Module, run: Callable[[], Any]) -> Trace:
        for number, (name, parameter) in enumerate(model.named_parameters()):
            self._parameters[parameter.untyped_storage()] = name
            self.mark(parameter, {number})
        with self, units.intercepting(self._names, self.record):
            outputs = run()
        self.trace.results |= self.sources(_tensors_in(outputs, set()))
        # What a hook has kept must not pass for a real value. These bytes are NaN in every type.
        for storage in self._made:
            storage.fill_(0xFF)
        return self.trace

    def mark(self, tensor: Tensor, sources: set[Source]) -> None:
        if tensor.layout is torch.strided:
            self._sources.setdefault(tensor.untyped_storage(), set()).update(sources)

    def sources(self, leaves: Iterable[Any]) -> set[Source]:
        return set().union(
            *(self._sources.get(each.untyped_storage(), ()) for each in _dense(leaves))
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tree_leaves((args, kwargs))
        sources = self.sources(inputs)
        name = func.overloadpacket.__name__
        if not sources or name.startswith("new_") or name.endswith("_like"):  # these read no value
            return func(*args, **kwargs)
        result = dry_run.run_cheaply(func, args, kwargs)
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if self._running is not None:
            self._running.reads |= sources
            self._running.cost += dry_run.cost_of(func, args, outputs)
            if name.startswith("nll_loss"):  # the last stage counts the targets of the first loss
                self._running.obstacle = f"{self._running.name} computes a loss of its own"
            sources = {Inside(len(self.trace.calls) - 1)}
        elif not all(map(dry_run.is_inexact, tree_leaves(result))):  # an index, a mask, a number
            self.trace.steering |= sources
        written = dry_run.written_by(func, args, kwargs)
        for tensor in written:
            if self._running is None and tensor.untyped_storage() in self._parameters:
                raise UnsupportedError(
                    f"The model rewrites {self._parameters[tensor.untyped_storage()]} between its "
                    "layers, in code that every stage of a pipeline runs. Use pp=1."
                )
            self.trace.overwritten |= self._outputs.get(tensor.untyped_storage(), set())
            self.mark(tensor, sources)
        given = {each.untyped_storage() for each in _dense(inputs)}
        for tensor in _dense(outputs):
            if tensor.untyped_storage() not in given:
                self.mark(tensor, sources)
                self._made.add(tensor.untyped_storage())
        return result

    def record(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(unit, self._names[unit])
        self._check_checkpointing(call)
        self.trace.calls.append(call)
        containers = units.containers_in_reach(unit, args, kwargs)
        before = {place: copy.copy(each) for place, each in containers.items()}
        self._running = call
        try:
            result = units.call(unit, args, kwargs)
            call.stashes = list(self._stashes(containers, before))
            places = [(containers[each.place], len(before[each.place])) for each in call.stashes]
            stashed = [each.read(*place) for each, place in zip(call.stashes, places, strict=True)]
            leaves, call.structure = tree_flatten((result, stashed))
            leaves = [self._give_out(call, leaf, (*args, *kwargs.values())) for leaf in leaves]
        finally:
            self._running = None
        result, stashed = tree_unflatten(leaves, call.structure)
        for stash, place, values in zip(call.stashes, places, stashed, strict=True):
            stash.write(*place, values)
            if isinstance(
                stash.place, nn.Module
            ):  # a criterion may look for an auxiliary loss here
                scalars = (each for each in tree_leaves(values) if getattr(each, "ndim", 1) == 0)
                self.trace.results |= self.sources(scalars)
        return result

    def _stashes(self, now: Mapping[Any, Any], before: Mapping[Any, Any]) -> Iterator[Stash]:
        for place, container in now.items():
            if isinstance(container, list):
                if len(container) > len(before[place]):
                    yield Stash(place, None)
                continue
            new = (key for key, value in container.items() if before[place].get(key) is not value)
            if keys := tuple(key for key in new if self._matters(tree_leaves(container[key]))):
                yield Stash(place, keys)

    def _matters(self, leaves: list[Any]) -> bool:
        can_be_sent = all(isinstance(each, (Tensor, *PLAIN_VALUES)) for each in leaves)
        return can_be_sent or bool(self.sources(leaves))

    def _give_out(self, call: Call, leaf: Any, arguments: Sequence[Any]) -> Any:
        """A tensor leaves as a copy, so that it is a source of its own even if it was passed in."""
        output = Output(len(self.trace.calls) - 1, len(call.sizes))
        call.sizes.append(leaf.numel() if isinstance(leaf, Tensor) else 0)
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
            aliases = self._outputs.get(leaf.untyped_storage(), set())
            leaf = leaf.clone()
            self._sources[leaf.untyped_storage()] = {output}
            self._outputs[leaf.untyped_storage()] = {output, *aliases}
            if not leaf.is_floating_point():  # no NaN could stand for it
                self.trace.steering.add(output)
        elif not isinstance(leaf, PLAIN_VALUES):
            given = [index for index, each in enumerate(arguments) if each is leaf]
            if given:
                call.arguments[output.leaf] = given[0]
            else:
                call.obstacle = f"{call.name} returns a {type(leaf).__name__}, which cannot be sent"
        return leaf

    def _check_checkpointing(self, call: Call) -> None:
        """A checkpoint runs its code again during backward, where nothing is replayed."""
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        spans_units = is_checkpoint and hooks[0] is self._checkpoint
        self._checkpoint = hooks[0] if is_checkpoint else None
        in_custom_function = torch.is_inference_mode_enabled() == torch._C._is_fwd_grad_enabled()
        if spans_units or in_custom_function:
            raise UnsupportedError(
                f"The model calls {call.name} inside a checkpoint of several layers, a reentrant "
                "one or a custom autograd function, which a pipeline cannot cut. Turn the model's "
                "own checkpointing off, and use Strategy(recompute=True)."
            )


def _dense(leaves: Iterable[Any]) -> Iterator[Tensor]:
    return (each for each in leaves if isinstance(each, Tensor) and each.layout is torch.strided)


def _counters(model: nn.Module) -> dict[str, object]:
    """The modules' numbers, and for their saved buffers what changes when one is written."""
    found: dict[str, object] = {}
    for path, module in model.named_modules():
        own = {name: each for name, each in vars(module).items() if type(each) in (int, float)}
        for name in units.saved_buffers(module):
            buffer = module.get_buffer(name)
            own[name] = id(buffer), buffer._version
        found |= {f"{path}.{name}".lstrip("."): each for name, each in own.items()}
    return found


def _changes(
    before: dict[str, object], after: dict[str, object], called: tuple[str, ...]
) -> list[str]:
    return [
        name for name in after if before.get(name) != after[name] and not name.startswith(called)
    ]


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Also those in the user's own classes. A key-value cache is of no use to a step."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif id(leaf) not in seen and not (isinstance(leaf, nn.Module | type) or hf.is_cache(leaf)):
            seen.add(id(leaf))
            slots = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
            yield from _tensors_in([*slots, *getattr(leaf, "__dict__", {}).values()], seen)
