"""Plays a schedule through without running anything: does it end, when, and in how much memory."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from meshwright.pipeline.schedules import Action, Schedule


class DeadlockError(ValueError):
    """Each stage that has work left waits for something that will never come."""


@dataclass(frozen=True)
class Simulation:
    duration: float
    idle: tuple[float, ...]  # for each stage, the share of `duration` in which it waits
    peak_activations: tuple[int, ...]  # for each stage, the most forwards that it keeps at once

    @property
    def bubble(self) -> float:
        return sum(self.idle) / len(self.idle)


def simulate(schedule: Schedule, costs: Callable[[Action], float] | None = None) -> Simulation:
    """`costs` gives each action's time. By default a backward, with its weight gradients, takes
    twice as long as a forward. Messages take none."""
    split = any(each.kind == "weights" for actions in schedule.actions for each in actions)
    costs = costs or (lambda action: 2 if action.kind == "backward" and not split else 1)
    queues = [deque(actions) for actions in schedule.actions]
    clocks = [0.0] * len(queues)
    ends: dict[Action | None, float] = {None: 0.0}
    while any(queues):
        done = len(ends)
        for stage, queue in enumerate(queues):
            while queue and (ready := ends.get(schedule.input_of(queue[0]))) is not None:
                action = queue.popleft()
                clocks[stage] = ends[action] = max(clocks[stage], ready) + costs(action)
        if len(ends) == done:
            waiting = {stage: queue[0] for stage, queue in enumerate(queues) if queue}
            raise DeadlockError(f"These stages wait for ever to start these actions: {waiting}")
    duration = max(clocks)
    busy = (sum(map(costs, actions)) for actions in schedule.actions)
    return Simulation(
        duration,
        idle=tuple(1 - each / duration if duration else 0.0 for each in busy),
        peak_activations=tuple(_peak(actions, split) for actions in schedule.actions),
    )


def _peak(actions: Sequence[Action], split: bool) -> int:
    change = {"forward": 1, "weights" if split else "backward": -1}
    return max(accumulate((change.get(each.kind, 0) for each in actions), initial=0))
