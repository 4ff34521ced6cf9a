"""Which of a model's tensors transformers would save, under which names, and made from which.

On disk, experts are apart and many names are older ones. transformers converts a whole state dict
at once. Running that on the meta device shows the smallest groups that convert by themselves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Group:
    names: tuple[str, ...]  # in the model's state dict
    on_disk: dict[str, Tensor]  # what becomes of them, on the meta device

    def convert(self, model: Any, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        # Some renamings depend on the other names in the state dict, so the planned ones hold.
        converted = revert_weight_conversion(model, dict(zip(self.names, tensors, strict=True)))
        for (name, layout), tensor in zip(self.on_disk.items(), converted.values(), strict=True):
            if tensor.shape != layout.shape:
                raise ValueError(f"{name} is {list(tensor.shape)}, not {list(layout.shape)}")
        return {
            name: tensor.to(layout.dtype)
            for (name, layout), tensor in zip(self.on_disk.items(), converted.values(), strict=True)
        }


def groups_to_save(model: Any, layouts: Mapping[str, Tensor]) -> list[Group]:
    """`layouts` is the state dict on the meta device, with one tensor for all names of a tie."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored = model._keys_to_ignore_on_save or ()
    state = {name: layout for name, layout in layouts.items() if name not in ignored}
    state = remove_tied_weights_from_state_dict(state, model)
    with _Mixing(state) as mixing:
        converted = revert_weight_conversion(model, dict(state))
    groups: dict[frozenset[str], dict[str, Tensor]] = {}
    for name, layout in converted.items():
        groups.setdefault(frozenset(mixing.names_with(layout)), {})[name] = layout
    return [Group(tuple(sorted(names)), on_disk) for names, on_disk in groups.items()]


class _Mixing(TorchDispatchMode):
    """Follows which of the named tensors meet in an operation, directly or through others."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {layout: {name} for name, layout in state.items()}
        self._together = {name: {name} for name in state}

    def names_with(self, tensor: Tensor) -> set[str]:
        return set().union(*(self._together[name] for name in self._names.get(tensor, ())))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        names = set().union(*map(self.names_with, tensors))
        self._together |= dict.fromkeys(names, names)
        self._names |= dict.fromkeys(tensors, names)
        return result
