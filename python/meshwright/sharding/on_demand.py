"""Under ZeRO-3, a parameter gathers its weights when something reads it.

The user's parameter objects stay, and change their class. So it does not matter who reads which
parameter, or from where: a layer, its parent, a criterion, a hook, or the user between two steps.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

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
# After these, changes in place no longer show in the parameter's version.
_ESCAPES = frozenset(["data", "detach", "numpy", "untyped_storage"])


class Supplier(Protocol):
    def supply(self, parameters: list[Tensor], lent: bool) -> None:
        """Makes them hold their values. If `lent`, those may be changed behind its back."""

    def saving(self) -> AbstractContextManager[None]:
        """In which autograd keeps no gathered weights alive."""


class ShardedParameter(native.ParameterOnDemand):
    supplier: Supplier

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
        with torch._C.DisableTorchFunctionSubclass():
            if attribute in _METADATA or native.is_dry_run():
                return func(*args, **kwargs)
            is_assignment = (name, attribute) == ("__set__", "data")
            if is_assignment and _leaves_as_it_is(*args):
                return None
            in_backward = torch._C._current_graph_task_id() != -1
            found = list(_parameters_in((*args, *kwargs.values())))
            with _supplied(found, lent=attribute in _ESCAPES and not in_backward):
                return args[0].data.copy_(args[1]) if is_assignment else func(*args, **kwargs)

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
    with _supplied(found, lent=False):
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


def _supplied(parameters: list[ShardedParameter], lent: bool) -> AbstractContextManager[None]:
    suppliers = dict.fromkeys(each.supplier for each in parameters)
    for supplier in suppliers:
        supplier.supply([each for each in parameters if each.supplier is supplier], lent)
    if not suppliers or not torch.is_grad_enabled():
        return nullcontext()
    return next(iter(suppliers)).saving()


def _parameters_in(values: Iterable[Any]) -> Iterator[ShardedParameter]:
    for value in values:
        if type(value) is ShardedParameter:
            yield value
        elif type(value) in (list, tuple):
            yield from _parameters_in(value)


def _leaves_as_it_is(parameter: Tensor, value: Tensor) -> bool:
    """Whether `parameter.data = value` changes nothing. It refuses what is no change of values."""
    if (value.shape, value.dtype, value.device) != (
        parameter.shape,
        parameter.dtype,
        parameter.device,
    ):
        raise UnsupportedError(
            "A parameter was given another shape, type or device after initialize, so the engine "
            "cannot train it. Do that before initialize."
        )
    return value is parameter
