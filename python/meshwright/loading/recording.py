"""Records torch's operations in place of running them.

Every new CPU tensor is a placeholder, and so is all that is computed from one. The meta device
tells the shapes. Whatever needs actual values (`item`, `nonzero`, a copy into an ordinary tensor)
gets them at once, by replay. Ordinary tensors among themselves work as ever.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.errors import UnsupportedError
from meshwright.loading.files import StoredTensor
from meshwright.loading.history import Step, Value
from meshwright.loading.placeholders import Memory, View, noted_view, placeholder, view_of
from meshwright.loading.replay import DRAWS, FILLS, Replay, truncated_normal, unrecorded

aten = torch.ops.aten

_OVERWRITE = DRAWS | FILLS | {aten.copy_.default, aten.fill_.Tensor}
_REPLACE_MEMORY = {aten.set_, aten.resize_, aten.resize_as_}
# These go to a tensor's memory or strides directly, and so never reach a dispatch mode.
_READ_VALUES = {"__array__", "__format__", "__reduce_ex__", "__repr__", "numpy", "tolist"}
_READ_LAYOUT = {"is_contiguous", "storage_offset", "stride"}
_TAKE_ADDRESS = {"__dlpack__", "data_ptr", "share_memory_"}
_READ_LISTS = {torch.as_tensor, torch.tensor, Tensor.new_tensor}


def is_recording() -> bool:
    return any(isinstance(mode, _Operations) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def recording() -> Iterator[None]:
    if is_recording():
        yield
        return
    with (
        patch.object(torch.nn.init, "_no_grad_trunc_normal_", _truncate),
        _Methods(),
        _Operations(),
    ):
        yield


def stand_for(stored: StoredTensor) -> Tensor:
    """A placeholder for a tensor in a file."""
    with unrecorded():
        view = View(Memory(), torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
        view.memory.step = Step(stored, results=(view.blank,))
        return placeholder(view)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return _dispatch(func, args, kwargs or {})


class _Methods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _READ_LISTS:
            args = [_computed(each) if isinstance(each, list | tuple) else each for each in args]
        elif args and (view := noted_view(args[0])):
            if name in _TAKE_ADDRESS:
                raise UnsupportedError(
                    f"{name} needs a tensor's memory, and inside lazy_init it has none. Save or "
                    "share the model after initialize, or build it without a lazy start."
                )
            if name in _READ_LAYOUT:
                return func(view.layout, *args[1:], **kwargs)
            if name in _READ_VALUES:
                return _read_values(func, args, kwargs)
            if name == "contiguous" and view.layout.is_contiguous(*args[1:], **kwargs):
                return args[0]
            if name == "__deepcopy__":
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **kwargs)


def _read_values(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with unrecorded():
        result = method(_computed(args[0]), *args[1:], **kwargs)
    if hasattr(result, "setflags"):
        result.setflags(write=False)  # the array is a copy, so that an edit would be lost
    return result


def _truncate(
    tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """`trunc_normal_` draws again until all values fit, so it is recorded as a whole."""
    if not is_recording() or noted_view(tensor) is None:
        return truncated_normal(tensor, mean, std, a, b, generator)
    with unrecorded():
        _record(truncated_normal, (tensor, mean, std, a, b), {}, [tensor], [], _new_seed(generator))
    return tensor


def _dispatch(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    lazy = [each for each in tensors if noted_view(each)]
    device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
    is_new = not tensors or _needs_only_shape(operation)
    if not lazy and not (is_new and device.type == "cpu"):
        return operation(*args, **kwargs)
    written = _written(operation, args, kwargs)
    if operation.overloadpacket in _REPLACE_MEMORY:
        if noted_view(args[0]):
            args[0].data = _computed(args[0])
        return operation(args[0], *_computed(args[1:]), **kwargs)
    if operation.is_view or torch.Tag.inplace_view in operation.tags:
        return (
            _take_view(operation, args, kwargs)
            if noted_view(args[0])
            else operation(*args, **kwargs)
        )
    if device.type == "meta":
        return operation(*_on_meta(args), **_on_meta(kwargs)) if not written else written[0]
    if written and not any(map(noted_view, written)):
        return operation(*_computed(args), **_computed(kwargs))
    if device.type != "cpu" and not is_new:
        raise UnsupportedError(
            f"A lazy tensor cannot be moved to {device}, since it has no values yet. Leave the "
            "model on the CPU: initialize puts each rank's share on its device."
        )
    if device.type != "cpu":
        return operation(*args, **kwargs)
    return _defer(operation, args, kwargs, written)


def _defer(operation: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    if not all(map(noted_view, written)):
        raise UnsupportedError(
            f"{operation} changes lazy and ordinary tensors at once, which lazy_init cannot "
            "record. Make all of them inside lazy_init, or build the model without it."
        )
    generator = kwargs.get("generator")
    plain = {**kwargs, "generator": None} if generator else kwargs
    layouts = None if operation in DRAWS | FILLS else _foretell(operation, args, plain, written)
    if not written and not _can_be_lazy(layouts):
        return operation(*_computed(args), **_computed(kwargs))
    seed = _new_seed(generator) if torch.Tag.nondeterministic_seeded in operation.tags else None
    if written:
        _record(operation, args, plain, written, [], seed)
        returns = operation._schema.returns
        return tuple(written) if len(returns) > 1 else written[0] if returns else None
    views = tree_map_only(Tensor, lambda layout: View(Memory(), layout), layouts)
    _record(operation, args, plain, [], tree_leaves(views), seed)
    return tree_map_only(View, placeholder, views)


def _foretell(operation: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """The results on the meta device, or None where they depend on values."""
    takes_device = any(
        each.name == "device" for each in operation._schema.arguments if each.kwarg_only
    )
    place = {"device": torch.device("meta")} if takes_device else {}
    meta_args, meta_kwargs = _on_meta((args, kwargs))
    try:
        layouts = operation(*meta_args, **meta_kwargs | place)
    except (RuntimeError, NotImplementedError):
        if written:  # raises what the operation has against its arguments, if anything
            operation(*_computed(args), **_computed(kwargs))
        return None
    for before, after in zip(written, _written(operation, meta_args, meta_kwargs), strict=True):
        if before.shape != after.shape:
            raise UnsupportedError(
                f"{operation} resizes a tensor from {list(before.shape)} to {list(after.shape)}, "
                "which lazy_init cannot record. Make the tensor in its final shape."
            )
    return layouts


def _can_be_lazy(layouts: Any) -> bool:
    return all(
        isinstance(each, Tensor) and each.is_meta and each.layout == torch.strided and each.numel()
        for each in tree_leaves(layouts)
    )


def _record(
    function: Any, args: Any, kwargs: Any, written: list[Tensor], made: list[View], seed: int | None
) -> None:
    def freeze(tensor: Tensor) -> Tensor | Value:
        view = view_of(tensor)
        return view.value if view else tensor.detach().to("cpu", copy=True)

    if function is not truncated_normal and _needs_only_shape(function):
        # No other argument of these is a tensor.
        frozen = (View(Memory(), _on_meta(args[0])).blank, *args[1:])
    else:
        frozen, kwargs = tree_map_only(Tensor, freeze, (args, kwargs))
    if function in _OVERWRITE and frozen[0].fills_memory:
        frozen = (Value(frozen[0].memory, frozen[0].layout, None), *frozen[1:])
    step = Step(function, frozen, kwargs, tuple(view.blank for view in made), seed)
    for view in [*made, *filter(None, map(noted_view, written))]:
        view.memory.step = step


def _take_view(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    view = view_of(args[0])
    assert view is not None
    if operation is aten._reshape_alias.default:  # its strides are the placeholder's
        operation, args = aten.view.default, args[:2]
    try:
        layouts = operation(*_on_meta(args), **kwargs)
    except (RuntimeError, ValueError):
        if operation is not aten.view.default or view.layout.is_contiguous():
            raise
        # `reshape` took a view to be possible, as it always is with strides of 0.
        copy = _defer(aten.clone.default, args[:1], {"memory_format": torch.contiguous_format}, [])
        return _take_view(operation, (copy, *args[1:]), kwargs)
    results = tree_map_only(Tensor, lambda layout: placeholder(View(view.memory, layout)), layouts)
    if torch.Tag.inplace_view not in operation.tags:
        return results
    args[0].data = results
    return args[0]


def _written(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operation._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [each for each in tree_leaves(given) if isinstance(each, Tensor)]


def _needs_only_shape(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    is_named_so = name.endswith("_like") or name.startswith("new_")
    arguments = operation._schema.arguments
    return is_named_so and sum("Tensor" in str(each.type) for each in arguments) == 1


def _new_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**62, (), generator=generator, device=device))


def _on_meta(tree: Any) -> Any:
    def layout(tensor: Tensor) -> Tensor:
        view = view_of(tensor)
        return view.layout.detach() if view else torch.empty_like(tensor, device="meta")

    return tree_map_only(Tensor, layout, tree)


def _computed(tree: Any) -> Any:
    def compute(tensor: Tensor) -> Tensor:
        view = view_of(tensor)
        return Replay().whole(view.value) if view else tensor

    with unrecorded():
        return tree_map_only(Tensor, compute, tree)
