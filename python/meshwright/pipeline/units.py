"""Units: the modules whose calls a pipeline deals out to its stages, and what such a call leaves.

A unit is a block, or any other module that has state or is listed, and that has no block inside
it. Only the outermost call counts. The code between calls is *glue*, which every stage runs.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.backends import mha

from meshwright import hf

Handler = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def find_units(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Every module that is a unit if it is called from glue, with its name."""
    inner_blocks = set(blocks) - {model}
    lists = (each for each in model.modules() if isinstance(each, nn.Sequential | nn.ModuleList))
    listed = {member for each in lists for member in each}
    return {
        module: name
        for name, module in model.named_modules()
        if module is not model
        if module in listed or module in inner_blocks or _has_state(module)
        if module in inner_blocks or inner_blocks.isdisjoint(module.modules())
    }


def saved_buffers(module: nn.Module) -> Iterator[str]:
    """The names of the module's own buffers that its state dict has."""
    names = (name for name, _ in module.named_buffers(recurse=False))
    return (name for name in names if name not in module._non_persistent_buffers_set)


def _has_state(module: nn.Module) -> bool:
    has_parameters = next(module.parameters(), None) is not None
    return has_parameters or any(any(saved_buffers(each)) for each in module.modules())


@contextmanager
def intercepting(units: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Within this, `handler` stands for each outermost call of a unit, its hooks included."""
    inside = False

    def intercept(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return call(unit, args, kwargs)
        inside = True
        try:
            return handler(unit, args, kwargs)
        finally:
            inside = False

    for unit in units:
        vars(unit)["_call_impl"] = partial(intercept, unit)
    # torch's encoder has a path for inference whose nested tensors cannot be sent.
    had_fast_path = mha.get_fastpath_enabled()
    mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        mha.set_fastpath_enabled(had_fast_path)
        for unit in units:
            del vars(unit)["_call_impl"]


def call(unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Really runs the unit."""
    return type(unit)._call_impl(unit, *args, **kwargs)


class Stash(NamedTuple):
    """A place besides its result where a call leaves tensors for later code: a list or dict that
    it was given, transformers' record of router logits and hidden states, or an attribute."""

    place: int | str | nn.Module  # an argument's index, a record's name, or the attribute's module
    keys: tuple[Any, ...] | None  # what it sets in a dict. To a list it appends.

    def container(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.place, nn.Module):
            return vars(self.place)
        if isinstance(self.place, str):
            return hf.captured_outputs()[self.place]
        return (*args, *kwargs.values())[self.place]

    def read(self, container: Any, start: int) -> list[Any]:
        """`start` is how long the container was before the call."""
        return container[start:] if self.keys is None else [container[key] for key in self.keys]

    def write(self, container: Any, start: int, values: list[Any]) -> None:
        if self.keys is None:
            container[start:] = values
        else:
            container.update(zip(self.keys, values, strict=True))


def containers_in_reach(
    unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Any, Any]:
    """By its place, each container that the call might use as a stash."""
    arguments = enumerate((*args, *kwargs.values()))
    return {
        **{index: each for index, each in arguments if isinstance(each, list | MutableMapping)},
        **hf.captured_outputs(),
        **{module: vars(module) for module in unit.modules()},
    }
