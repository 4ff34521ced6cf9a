"""Under ZeRO-3, a parameter gathers its weights when something reads it.

The user's parameter objects stay, and change their class. So it does not matter who reads which
parameter, or from where: a layer, its parent, a criterion, a hook, or the user between two steps.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.errors import UnsupportedError
from meshwright.ops import native
from meshwright.ops.lazy_logits import METADATA

# What a parameter can answer without its values.
_METADATA = METADATA | {
    *("nelement", "itemsize", "nbytes", "is_quantized", "new_empty", "new_ones", "new_zeros"),
    *("grad", "grad_dtype", "grad_fn", "is_leaf", "requires_grad_", "_version"),
    *("register_hook", "register_post_accumulate_grad_hook"),
    *("_backward_hooks", "_post_accumulate_grad_hooks"),
}
_ALIASES = frozenset(["data", "detach", "numpy", "untyped_storage"])


class Supplier(Protocol):
    def supply(self, parameters: list[Tensor]) -> None:
        """Makes them hold their values."""

    def lend(self, parameter: Tensor) -> None:
        """Says that its values may now be changed through another tensor."""

    def saving(self) -> AbstractContextManager[None]:
        """In which autograd keeps no gathered weights alive."""


class ShardedParameter(native.ParameterOnDemand):
    supplier: Supplier

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if func in (torch.autograd.grad, torch.autograd.backward):
            # What they run must still be able to gather, so they get no parameter to hand back.
            with torch._C.DisableTorchFunctionSubclass():
                args, kwargs = tree_map_only(ShardedParameter, get_gradient_edge, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if attribute in _METADATA or native.is_dry_run():
                return func(*args, **kwargs)
            if (name, attribute) == ("__set__", "data"):
                return _check_assignment(*args)
            found = list(_parameters_in((*args, *kwargs.values())))
            with _supplied(found):
                result = func(*args, **kwargs)
            if _escapes(attribute, result):
                for each in found:
                    each.supplier.lend(each)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self._whole())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole().__reduce_ex__(protocol)

    def _whole(self) -> nn.Parameter:
        with torch.no_grad():
            return nn.Parameter(self.clone(), self.requires_grad)


@contextmanager
def as_plain(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Within this they are ordinary parameters, which torch.compile can trace."""
    found = [] if native.is_dry_run() else list(_parameters_in(parameters))
    with _supplied(found):
        try:
            for each in found:
                each.__class__ = nn.Parameter  # type: ignore[assignment]
            yield
        finally:
            for each in found:
                each.__class__ = ShardedParameter


def adopt(parameter: Tensor, supplier: Supplier) -> None:
    parameter.__class__ = ShardedParameter
    vars(parameter)["supplier"] = supplier


def _supplied(parameters: list[ShardedParameter]) -> AbstractContextManager[None]:
    suppliers = dict.fromkeys(each.supplier for each in parameters)
    for supplier in suppliers:
        supplier.supply([each for each in parameters if each.supplier is supplier])
    if not suppliers or not torch.is_grad_enabled():
        return nullcontext()
    return next(iter(suppliers)).saving()


def _parameters_in(values: Iterable[Any]) -> Iterator[ShardedParameter]:
    for value in values:
        if type(value) is ShardedParameter:
            yield value
        elif type(value) in (list, tuple):
            yield from _parameters_in(value)


def _escapes(operation: str, result: object) -> bool:
    """Whether the user may change a parameter through `result`, unseen or after its release. The
    views that layers make, in a forward or backward pass, are only read."""
    if torch._C._current_graph_task_id() != -1:
        return False
    in_forward = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    leaves = () if in_forward else tree_leaves(result)
    return operation in _ALIASES or any(type(each) is Tensor and each._is_view() for each in leaves)


def _check_assignment(parameter: Tensor, value: Tensor) -> None:
    if value is not parameter:  # as it is in a model.to() that changes nothing
        raise UnsupportedError(
            "A parameter cannot be given other storage after initialize, by .to() or by assigning "
            "to .data. Do that before initialize, or change its values with .data.copy_()."
        )


def _gather_own(module: nn.Module, _: object) -> None:
    if not (torch.compiler.is_compiling() or native.is_dry_run()):
        _supplied(list(_parameters_in(module.parameters(recurse=False))))


def gather_before_calls(model: nn.Module) -> None:
    """Extensions and TorchScript read a parameter without telling it. torch's layers never do."""
    for module in model.modules():
        if module._parameters and not type(module).__module__.startswith("torch.nn."):
            module.register_forward_pre_hook(_gather_own)
