"""How much of a pipeline's step each stage waits: as measured, and as the simulator predicts."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from meshwright.pipeline import Schedule, simulate
from tools.benchmarks.training.workload import Timeline


@dataclass(frozen=True)
class Idle:
    """One stage's share of the time from the step's first action to its last."""

    measured: float
    predicted: float
    """From the step's mean time for each kind of action on each chunk, and free messages."""

    ideal: float
    """If all chunks took equal times as well."""


def idle_shares(stages: list[Timeline]) -> list[Idle]:
    """The stages run on one host, so their clocks agree."""
    seconds, stage_of = defaultdict(list), {}
    for stage, timeline in enumerate(stages):
        for action, start, end in timeline:
            seconds[action.kind, action.chunk].append(end - start)
            stage_of[action.chunk] = stage
    schedule = Schedule(
        tuple(stage_of[chunk] for chunk in sorted(stage_of)),
        tuple(tuple(action for action, _, _ in timeline) for timeline in stages),
    )
    predicted = simulate(schedule, lambda each: statistics.mean(seconds[each.kind, each.chunk]))
    duration = max(each[-1][2] for each in stages) - min(each[0][1] for each in stages)
    measured = [1 - sum(end - start for _, start, end in each) / duration for each in stages]
    return list(map(Idle, measured, predicted.idle, simulate(schedule).idle))
