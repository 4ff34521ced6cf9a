"""The life of a lazy model: built, read from, and made ordinary."""

import gc
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from meshwright.errors import UnsupportedError
from meshwright.loading.guards import guard_module, guard_parameter, is_guarded, remove_guards
from meshwright.loading.placeholders import WHAT_WORKS, Memory, View, noted_view, view_of
from meshwright.loading.recording import is_recording, recording
from meshwright.loading.replay import Replay, laid_out, unrecorded
from meshwright.loading.sources import Source

Model = TypeVar("Model", bound=nn.Module)

_CHEAP = 2**24  # bytes that are computed sooner than the garbage collector could rule them out
_was_used = threading.Event()  # until then, no NaN can have come from a placeholder


@contextmanager
def lazy_init() -> Iterator[None]:
    """Modules built within this allocate no parameters, and changes to them are recorded.

    When it ends, every other tensor that is still in use, a buffer above all, gets its values.
    """
    if is_recording():
        yield
        return
    _was_used.set()
    succeeded = False
    try:
        with recording():
            yield
        succeeded = True
    finally:
        with unrecorded():
            _finish(succeeded)


def source_of(parameter: Tensor) -> Source | None:
    """None for an ordinary parameter. Ask before replacing `parameter.data`, and keep the answer.

    Refuses a parameter that was changed, or made from a lazy one, while nothing was recording.
    """
    with unrecorded():
        view = view_of(parameter)
        if view is not None and is_guarded(parameter):
            return Source(view.value)
        if view is not None or (_was_used.is_set() and _holds_nan(parameter)):
            raise UnsupportedError(
                f"A parameter of shape {list(parameter.shape)} holds NaN, as one does that was "
                "made from a lazy parameter, by resize_token_embeddings for example. " + WHAT_WORKS
            )
    return None


def release(model: nn.Module) -> None:
    """Takes the guards off, once the values are read. From then on no parameter has a source."""
    remove_guards(model)
    with unrecorded():
        for parameter in model.parameters():
            if noted_view(parameter):  # another pipeline stage holds it
                single = parameter.data.as_strided((), ()).clone()
                parameter.data = single.expand(parameter.shape)


def materialise(model: Model) -> Model:
    """Gives `model` its weights, in place and in this process: those that any layout would get."""
    sources = {}
    for name, parameter in model.named_parameters():
        try:
            sources[parameter] = source_of(parameter)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name}: {error}") from None
    with unrecorded():
        for parameter, source in sources.items():
            if source is not None:
                (whole,) = source.read([tuple(slice(0, size) for size in source.shape)])
                parameter.data = whole.to(parameter.dtype)
    release(model)
    return model


def _holds_nan(parameter: Tensor) -> bool:
    is_stored = parameter.layout == torch.strided and not (parameter.is_meta or is_lazy(parameter))
    if not (is_stored and parameter.is_floating_point() and parameter.numel()):
        return False
    # With a stride of 0 it is an engine's placeholder. The maximum takes no memory to find.
    return all(parameter.stride()) and bool(parameter.detach().max().isnan())


def _finish(succeeded: bool) -> None:
    """Tensors hide in attributes, lists and caches, and only the garbage collector knows all."""
    loose = _guard_and_find_loose()
    if sum(views[0][1].layout.nbytes for views in loose.values()) > _CHEAP:
        del loose
        gc.collect()
        loose = _guard_and_find_loose()
    for views in loose.values():
        first = views[0][1]
        # After an error the traceback may hold a whole checkpoint.
        if succeeded or first.layout.untyped_storage().nbytes() <= _CHEAP // 16:
            storage = Replay().whole(first.value).untyped_storage()
            for tensor, view in views:
                tensor.data = laid_out(storage, view.layout)


def _guard_and_find_loose() -> dict[Memory, list[tuple[Tensor, View]]]:
    """Guards lazy parameters and their modules. Returns the placeholders of all other memory."""
    alive = gc.get_objects()
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, Tensor | nn.Module)}
    tensors = defaultdict(list)
    of_parameters = set()
    for each in [each for each in alive if type(each) in kinds]:
        if isinstance(each, nn.Module):
            if _has_lazy_parameters(each):
                guard_module(each)
        elif view := noted_view(each):
            if each.shape == view.layout.shape:  # or it was sliced while nothing was recording
                tensors[view.memory].append((each, view))
            if isinstance(each, nn.Parameter):
                guard_parameter(each)
                of_parameters.add(view.memory)
    return {memory: views for memory, views in tensors.items() if memory not in of_parameters}


def _has_lazy_parameters(module: nn.Module) -> bool:
    """Its own, or those of a list or a dict of parameters, which is never called itself."""
    attributes = vars(module)  # a constructor that failed may have set none
    owners = [attributes] + [
        vars(child)
        for child in attributes.get("_modules", {}).values()
        if isinstance(child, nn.ParameterList | nn.ParameterDict)
    ]
    tables = [owner.get("_parameters") for owner in owners]
    return any(
        noted_view(each) for table in tables if type(table) is dict for each in table.values()
    )
