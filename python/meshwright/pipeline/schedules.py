"""Schedules as data: for each stage, the list of what it does.

Messages are implied. An action waits for its input, and sending never waits. So leaving
micro-batches out of a schedule cannot make it deadlock, which is how each serves any number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Literal, NamedTuple


class Action(NamedTuple):
    """Where a schedule has "weights" actions, "backward" leaves weight gradients to them."""

    kind: Literal["forward", "backward", "weights"]
    chunk: int
    microbatch: int


@dataclass(frozen=True)
class Schedule:
    stage_of: tuple[int, ...]  # for each chunk
    actions: tuple[tuple[Action, ...], ...]  # for each stage

    def input_of(self, action: Action) -> Action | None:
        """The action that must end before this one can start."""
        kind, chunk, microbatch = action
        if kind == "weights":
            return Action("backward", chunk, microbatch)
        if kind == "forward":
            return Action(kind, chunk - 1, microbatch) if chunk else None
        if chunk == len(self.stage_of) - 1:
            return Action("forward", chunk, microbatch)
        return Action(kind, chunk + 1, microbatch)


def stages_of_chunks(name: str, stages: int, chunks_per_stage: int) -> tuple[int, ...]:
    if name == "zero-bubble":  # a V: there and back again
        return (*range(stages), *reversed(range(stages)))
    return tuple(range(stages)) * chunks_per_stage


@lru_cache(maxsize=64)
def make_schedule(
    name: str, stages: int, microbatches: int, chunks_per_stage: int = 1, training: bool = True
) -> Schedule:
    """`name` is a value of `Strategy.schedule`. Without `training` there are only forwards."""
    stage_of = stages_of_chunks(name, stages, chunks_per_stage)
    lists = []
    for stage in range(stages):
        if name == "zero-bubble":
            actions = _zero_bubble(stage, stages, max(microbatches, 2 * stages - 1))
        else:
            actions = _alternating(stage, stages, microbatches, chunks_per_stage)
        wanted = (each for each in actions if training or each.kind == "forward")
        lists.append(tuple(each for each in wanted if each.microbatch < microbatches))
    return Schedule(stage_of, tuple(lists))


def _alternating(stage: int, stages: int, microbatches: int, chunks: int) -> Iterator[Action]:
    """Some forwards, then one forward and one backward in turn. With several chunks, micro-batches
    go through each of them in groups of `stages` (Narayanan et al., 2021)."""
    own = range(stage, stages * chunks, stages)
    groups = [range(first, first + stages) for first in range(0, microbatches, stages)]
    forwards = [Action("forward", at, each) for group in groups for at in own for each in group]
    backwards = [
        Action("backward", at, each) for group in groups for at in reversed(own) for each in group
    ]
    later_stages = stages - stage - 1
    warm_up = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * stages
    yield from forwards[:warm_up]
    for index, backward in enumerate(backwards, warm_up):
        yield from forwards[index : index + 1]
        yield backward


def _zero_bubble(stage: int, stages: int, microbatches: int) -> Iterator[Action]:
    """The V schedule of Qi et al. (2024). Weight gradients hold nobody up, so a stage puts some
    off until the end, where it would otherwise be idle."""
    down, up, rest = stage, 2 * stages - 1 - stage, stages - stage
    forward_down, forward_up = ("forward", down), ("forward", up)
    backward_down, backward_up = ("backward", down), ("backward", up)
    weights_down, weights_up = ("weights", down), ("weights", up)
    steady = [forward_down, backward_down, weights_down, forward_up, backward_up, weights_up]
    phases = [
        (2 * rest - 1, [forward_down]),
        (stage, [forward_up, forward_down]),
        (rest, [forward_up, backward_up, weights_up]),
        (microbatches - stages, steady),
        (stage, [backward_down, backward_up]),
        (rest, [backward_down, weights_down]),
        (stage, [weights_up, weights_down]),
    ]
    numbers = {step: count() for step in steady}
    for repeats, steps in phases:
        for step in steps * repeats:
            yield Action(*step, next(numbers[step]))  # type: ignore[arg-type]
