"""A route: how one kind of micro-batch goes through a cut model.

What a model calls and returns depends on its inputs' keys and flags, so each new kind gets a dry
run of its own. Shapes do not count: they travel with each message.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from meshwright.errors import UnsupportedError
from meshwright.pipeline.cuts import Cut, bonds, parameters_needed
from meshwright.pipeline.trace import Call, Output, Trace, trace
from meshwright.pipeline.units import find_units

_ADVICE = "Pass initialize an example_batch like this micro-batch, or use pp=1."
_LARGEST_CHOICE = 128  # a larger number is taken for a size, and not for a flag or a layer


@dataclass(frozen=True)
class Route:
    calls: list[Call]
    watched: set[nn.Module]  # the units whose calls are compared with `calls`
    starts: list[int]  # each chunk's first call, and then the number of calls
    last_reads: dict[Output, int]
    overwritten: set[Output]


class Router:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        cut: Cut,
        stage_of: Sequence[int],
        device: torch.device,
    ) -> None:
        self._model, self._cut, self._stage_of, self._device = model, cut, stage_of, device
        self._names = find_units(model, blocks)
        self._outermost = {model.get_submodule(name) for name in cut.homes}
        self._routes: dict[Hashable, Route] = {}

    def route(self, batch: Mapping[str, Any], run: Callable[[], Any]) -> Route:
        """`run` calls the model on `batch`."""
        inputs = frozenset((key, *_kinds_of(value)) for key, value in batch.items())
        modes = self._model.training, torch.is_grad_enabled()
        kind = inputs, modes, frozenset(unit for unit in self._outermost if unit.training)
        if kind not in self._routes:
            self._routes[kind] = self._plan(trace(self._model, self._names, run, self._device))
        return self._routes[kind]

    def forget(self) -> None:
        self._routes.clear()

    def _plan(self, found: Trace) -> Route:
        chunks, last = self._chunks_of_calls(found), len(self._stage_of) - 1
        for source in found.results | found.steering:
            stages = self._stage_of if source in found.steering else [self._stage_of[last]]
            if isinstance(source, int) and not set(stages) <= set(self._cut.holders[source]):
                name = list(dict(self._model.named_parameters()))[source]
                raise UnsupportedError(
                    f"For this micro-batch the model reads {name} on a stage that does not hold "
                    f"it. {_ADVICE}"
                )
        for first, second, reason in bonds(found):
            if chunks[first] != [*chunks, last][second]:
                raise UnsupportedError(f"The pipeline is cut where {reason}. {_ADVICE}")
        return Route(
            found.calls,
            watched=self._outermost | {call.unit for call in found.calls},
            starts=[sum(at < chunk for at in chunks) for chunk in range(last + 2)],
            last_reads={key: at for key, at in found.last_reads().items() if type(key) is Output},
            overwritten=found.overwritten,
        )

    def _chunks_of_calls(self, found: Trace) -> list[int]:
        """Each call runs where the example's did, or else in the next chunk that can run it."""
        planned = defaultdict(list)
        for name, chunk in self._cut.calls:
            planned[name].append(chunk)
        chunks, holders = [0], self._cut.holders
        for call, needed in zip(found.calls, parameters_needed(self._model, found), strict=True):
            able = [
                chunk
                for chunk, stage in enumerate(self._stage_of)
                if chunk >= chunks[-1] and all(stage in holders[each] for each in needed)
            ]
            if not able:
                raise UnsupportedError(
                    f"For this micro-batch the model calls {call.name} after layers of a later "
                    f"stage, or it reads parameters that its stage does not hold. {_ADVICE}"
                )
            wanted = planned[call.name].pop(0) if planned[call.name] else None
            chunks.append(wanted if wanted in able else able[0])
        return chunks[1:]


def _kinds_of(value: object) -> list[object]:
    """A list of strings, such as the rows' names, is data."""
    leaves = tree_leaves(value)
    is_data = isinstance(value, list) and any(isinstance(each, str) for each in leaves)
    return [] if is_data else list(dict.fromkeys(map(_kind_of, leaves)))


def _kind_of(value: object) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.dim()
    is_choice = isinstance(value, str) or (isinstance(value, int) and abs(value) <= _LARGEST_CHOICE)
    return (type(value), value) if is_choice else type(value)
