"""The words in which a policy is written.

A table has only to make the forward pass right. Gradients then follow, since the backward of every
collective is its transpose. Whatever a table leaves out stays whole on every rank.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

Count = int | str | Callable[[Any], int]  # a number, an attribute's dotted name, or a function
Proportion = Literal["heads", "kv_heads", "heads/kv_heads"]


@dataclass(frozen=True)
class Layout:
    """The order of the heads along a dim. An MLP's features count as query heads."""

    sections: str  # "q" has a piece for each query head, "k" and "v" one for each key-value head
    by_head: bool = False  # whether the sections start again for each key-value head

    def __post_init__(self) -> None:
        if not self.sections or set(self.sections) - set("qkv"):
            raise ValueError(f"A layout is made of 'q', 'k' and 'v', but got {self.sections!r}.")


QUERIES = Layout("q")
KEYS = Layout("k")  # values too
QKV = Layout("qkv")
QKV_BY_HEAD = Layout("qkv", by_head=True)
GATE_AND_UP = Layout("qq")


@dataclass(frozen=True, kw_only=True)
class Region:
    """A stretch of a module's forward in which each rank computes some of the heads or features.

    All names but `at` are dotted paths from that module. Those that it lacks are passed over.
    """

    at: str  # a glob over the paths of the model's modules; "" is the model
    when: Callable[[Any], bool] | None = None  # narrows the modules that `at` finds
    heads: Count | None = None  # without heads, features are dealt out
    kv_heads: Count | None = None  # as many as `heads`, unless given
    columns: Mapping[str, Layout] = field(default_factory=dict)  # linear layers that lead in
    rows: tuple[str, ...] = ()  # linear layers that lead out, whose results the ranks sum
    # Other parameters to divide, each with its dim. Without rows, the module's result is summed.
    parameters: Mapping[str, tuple[int, Layout]] = field(default_factory=dict)
    biases: tuple[str, ...] = ()  # whole parameters of the module that this sum must count once
    attributes: Mapping[str, Proportion] = field(default_factory=dict)  # numbers to scale down
    inputs: Mapping[str, int] = field(default_factory=dict)  # arguments with heads along a dim
    gathered: tuple[str, ...] = ()  # linear layers divided on their own, with whole results

    def __post_init__(self) -> None:
        for name in ("rows", "biases", "gathered"):
            _check_tuple(name, getattr(self, name))
        if bool(self.columns) != bool(self.rows):
            raise ValueError(
                f"The region at {self.at!r} needs both columns and rows, or neither. To divide a "
                "linear layer on its own, list it under `gathered`."
            )

    @property
    def names(self) -> tuple[str, ...]:
        """Its layers and parameters."""
        return *self.columns, *self.rows, *self.parameters, *self.gathered

    def fitted(self, path: str, module: nn.Module) -> "Region | None":
        """This region for that one module, with only the names that it has, if it applies."""
        if not fnmatchcase(path, self.at):
            return None

        def has(name: str) -> bool:
            return member(module, name) is not None

        columns = {name: layout for name, layout in self.columns.items() if has(name)}
        needed = self.rows or (*self.parameters, *self.gathered)
        if not all(map(has, needed)) or bool(columns) != bool(self.columns):
            return None
        if self.when is not None and not self.when(module):
            return None
        return replace(
            self,
            at=path,
            columns=columns,
            parameters={name: cut for name, cut in self.parameters.items() if has(name)},
            biases=tuple(filter(has, self.biases)),
            attributes={name: scale for name, scale in self.attributes.items() if has(name)},
            gathered=tuple(filter(has, self.gathered)),
        )


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How the tensor-parallel ranks divide a model. Of two regions that name a layer, the first
    has it."""

    regions: tuple[Region, ...] = ()
    # Globs of the embeddings and heads to divide by token. Layers tied to them follow.
    vocabulary: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_tuple("vocabulary", self.vocabulary)

    def fitted(self, modules: Mapping[str, nn.Module], prefix: str = "") -> "Policy":
        """This policy with each of those modules that it covers spelled out, under `prefix`."""
        found = (region.fitted(*each) for region in self.regions for each in modules.items())
        layers = (path for glob in self.vocabulary for path in modules if fnmatchcase(path, glob))
        return Policy(
            regions=tuple(replace(each, at=joined(prefix, each.at)) for each in found if each),
            vocabulary=tuple(joined(prefix, path) for path in layers),
        )

    def __add__(self, other: "Policy") -> "Policy":
        return Policy(
            regions=(*self.regions, *other.regions),
            vocabulary=(*self.vocabulary, *other.vocabulary),
        )


def mlp(at: str, *layers: str) -> Region:
    """The region whose last layer is the row, and whose others are plain columns."""
    return Region(at=at, columns=dict.fromkeys(layers[:-1], QUERIES), rows=layers[-1:])


def member(module: nn.Module, name: str) -> Any:
    """The submodule, parameter or attribute of that dotted name, or None."""
    found: Any = module
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return found


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _check_tuple(field_name: str, names: object) -> None:
    if isinstance(names, str):
        raise TypeError(f"{field_name} takes several names. Write {field_name}=({names!r},).")
