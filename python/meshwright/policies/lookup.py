"""Finds the table of each part of a model.

A part is the model, a module whose class has a policy, or a transformers model inside something of
another family. Each module belongs to the nearest part around it.
"""

from dataclasses import dataclass, field, replace

from torch import nn

from meshwright.errors import UnsupportedError
from meshwright.hf import plans
from meshwright.policies.families import TABLES
from meshwright.policies.table import Policy, joined

_registered: dict[type[nn.Module] | str, Policy] = {}


@dataclass
class Part:
    path: str
    model: nn.Module
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by their paths from `model`

    @property
    def stock_modules(self) -> dict[str, nn.Module]:
        """Without those that a user has swapped in, of which no table of ours can know."""
        modules = self.modules.items()
        return {path: each for path, each in modules if plans.is_stock(each, self.model)}


def register_policy(model: type[nn.Module] | str, policy: Policy) -> None:
    """Gives a table to a class and its subclasses, or to a transformers `model_type`. It replaces
    the built-in one, and is taken on trust: `meshwright verify` compares it with one process."""
    is_class = isinstance(model, type) and issubclass(model, nn.Module)
    if not (is_class or isinstance(model, str)) or not isinstance(policy, Policy):
        raise TypeError(
            "register_policy takes a module's class or a model_type, and a Policy, but got "
            f"{type(model).__name__} and {type(policy).__name__}."
        )
    _registered[model] = policy


def find_policy(model: nn.Module) -> Policy:
    """The tables of all parts of `model` as one, with its modules spelled out. Empty if none has
    a table."""
    found = Policy()
    for part in find_parts(model):
        if (policy := _registered_for(part.model)) is not None:
            _check_names(policy, part)
            found += policy.fitted(part.modules, part.path)
        elif (policy := _built_in(part.model)) is not None:
            policy = replace(policy, vocabulary=plans.vocabulary_layers(part.model))
            found += policy.fitted(part.stock_modules, part.path)
    return found


def models_without_table(model: nn.Module) -> list[Part]:
    """The parts of `model` that are transformers models of other families."""
    stock = (part for part in find_parts(model) if plans.family(part.model) is not None)
    return [part for part in stock if not (_registered_for(part.model) or _built_in(part.model))]


def _registered_for(module: nn.Module) -> Policy | None:
    keys = *type(module).__mro__, plans.family(module)
    return next((_registered[key] for key in keys if key in _registered), None)


def _built_in(module: nn.Module) -> Policy | None:
    return None if plans.is_remote(module) else TABLES.get(plans.family(module) or "")


def find_parts(model: nn.Module) -> list[Part]:
    """Outermost first."""
    parts: dict[str, Part] = {}  # for the path of each module
    for path, module in model.named_modules():
        part = parts[path.rpartition(".")[0]] if path else None
        if part is None or _begins_part(module, part):
            part = Part(path, module)
        parts[path] = part
        part.modules[path.removeprefix(part.path).removeprefix(".")] = module
    return [part for path, part in parts.items() if path == part.path]


def _begins_part(module: nn.Module, around: Part) -> bool:
    has_own_policy = any(kind in _registered for kind in type(module).__mro__)
    return has_own_policy or plans.family(module) not in (None, plans.family(around.model))


def _check_names(policy: Policy, part: Part) -> None:
    """A name that fits no module at all is a slip of the pen."""
    unknown = [
        glob
        for glob in policy.vocabulary
        if not Policy(vocabulary=(glob,)).fitted(part.modules).vocabulary
    ]
    for region in policy.regions:
        fitted = Policy(regions=(replace(region, when=None),)).fitted(part.modules).regions
        found = {name for each in fitted for name in (*each.names, *each.attributes)}
        wanted = *region.names, *region.attributes
        unknown += [joined(region.at, name) for name in wanted if name not in found]
    if unknown:
        raise UnsupportedError(
            f"The policy of {type(part.model).__name__} finds no module with {', '.join(unknown)}. "
            "Spell them as in the model's named_modules()."
        )
