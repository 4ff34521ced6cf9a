"""Looks after a lazy model between `lazy_init` and `initialize`, when nothing is recording.

Its parameters are plain `nn.Parameter`s, so no mode or subclass sees what happens to them. The
commonest methods are therefore shadowed on each object. What gets past them changes a placeholder
or spreads its NaN, and `source_of` finds both.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import UnsupportedError
from meshwright.loading.placeholders import WHAT_WORKS, noted_view
from meshwright.loading.recording import is_recording, recording

_RECORDED = "__deepcopy__", "bfloat16", "cuda", "double", "float", "half", "to"
# Pickling, and steps of longer recipes such as trunc_normal_, whose other steps would go unseen.
_REFUSED = "__reduce_ex__", "add_", "copy_", "fill_", "mul_", "normal_", "uniform_", "zero_"


def guard_parameter(parameter: Tensor) -> None:
    vars(parameter).update({name: partial(_record, parameter, name) for name in _RECORDED})
    vars(parameter).update({name: partial(_refuse, parameter, name) for name in _REFUSED})


def is_guarded(parameter: Tensor) -> bool:
    return _RECORDED[0] in vars(parameter)


def guard_module(module: nn.Module) -> None:
    if _refuse_call not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_refuse_call)
        module.register_state_dict_pre_hook(_refuse_state_dict)


def remove_guards(model: nn.Module) -> None:
    for parameter in model.parameters():
        if is_guarded(parameter):
            for name in (*_RECORDED, *_REFUSED):
                del vars(parameter)[name]
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if hook in (_refuse_call, _refuse_state_dict):
                    del hooks[key]


def _record(parameter: Tensor, name: str, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(parameter), name)
    if noted_view(parameter) is None:
        return method(parameter, *args, **kwargs)
    with recording():
        result = method(parameter, *args, **kwargs)
    if isinstance(result, nn.Parameter):
        guard_parameter(result)
    return result


def _refuse(parameter: Tensor, name: str, *args: Any, **kwargs: Any) -> Any:
    if noted_view(parameter) and not is_recording():
        raise UnsupportedError(
            f"A lazy parameter has no values yet for {name} to work on. {WHAT_WORKS}"
        )
    return getattr(type(parameter), name)(parameter, *args, **kwargs)


def _refuse_call(module: nn.Module, args: Any) -> None:
    # Under a dispatch mode the call is recorded, or is a dry run on fake tensors.
    if not torch._C._len_torch_dispatch_stack() and any(map(noted_view, module.parameters())):
        raise UnsupportedError(
            f"This {type(module).__name__} was built lazily, and has no weights yet. Give it to "
            "meshwright.initialize, or to meshwright.materialise for use in one process."
        )


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        _refuse_call(module, ())
