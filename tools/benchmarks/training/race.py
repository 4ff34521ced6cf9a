"""Runs contenders on one workload, a step each in turn, so that all meet the same machine noise."""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from meshwright.train.ranks import RankError
from tools.benchmarks.training.contenders import Contender
from tools.benchmarks.training.idle import Idle, idle_shares
from tools.benchmarks.training.team import Team, start_team
from tools.benchmarks.training.workload import Timeline, Workload

_MEMORY_SAMPLE_SECONDS = 0.005


@dataclass
class Result:
    contender: Contender
    seconds: list[float] = field(default_factory=list)
    """Of each timed step, from the word to start until the last rank is done."""

    losses: list[float] = field(default_factory=list)
    """Of each step, timed or not, averaged over ranks."""

    idle: list[list[Idle]] = field(default_factory=list)
    """Of each stage in each timed step, if the contender is our pipeline."""

    peak_bytes: int = 0
    failure: str | None = None


def race(
    contenders: list[Contender],
    workload: Workload,
    *,
    rounds: int,
    budget_seconds: float,
    threads: int,
) -> list[Result]:
    """A warm-up step, `rounds` timed steps, then a step in which memory is sampled.

    Sampling slows a step down, which is why that one is not timed. A contender sits out the
    remaining rounds once its timed steps have taken `budget_seconds`. If its very first step takes
    longer than that, that step is its one timed step.
    """

    def warm_up(team: Team, result: Result) -> None:
        timed_step(team, result)
        if result.seconds[0] < budget_seconds:
            result.seconds.clear()
            result.idle.clear()

    def timed_step(team: Team, result: Result) -> None:
        if result.seconds and sum(result.seconds) >= budget_seconds:
            return
        start = time.perf_counter()
        team.begin_step()
        timelines = _finish_step(team, result)
        result.seconds.append(time.perf_counter() - start)
        if all(timelines):
            result.idle.append(idle_shares(timelines))
        print(f"{result.contender.label}: {result.seconds[-1]:.3f} s", file=sys.stderr)

    def sampled_step(team: Team, result: Result) -> None:
        result.peak_bytes = team.pss_bytes()
        team.begin_step()
        while not team.has_replied(_MEMORY_SAMPLE_SECONDS):
            result.peak_bytes = max(result.peak_bytes, team.pss_bytes())
        _finish_step(team, result)

    results = [Result(contender) for contender in contenders]
    with ExitStack() as stack:
        teams = []
        for result in results:
            # One at a time, because loading needs more memory than waiting does.
            print(f"Starting {result.contender.label}", file=sys.stderr)
            teams.append(stack.enter_context(start_team(result.contender, workload, threads)))
            _attempt(lambda team, _: team.replies(), teams[-1], result)
        for turn in [warm_up, *[timed_step] * rounds, sampled_step]:
            for team, result in zip(teams, results, strict=True):
                _attempt(turn, team, result)
    return results


def race_in_heats(
    contenders: list[Contender], run: Callable[[list[Contender]], list[Result]], rivals: int
) -> list[Result]:
    """Runs ours beside `rivals` of the others at a time, so that memory need not hold them all."""
    ours = [each for each in contenders if each.kind == "ours"]
    others = [each for each in contenders if each.kind != "ours"]
    results: dict[str, Result] = {}
    for first in range(0, max(len(others), 1), rivals):
        for result in run(ours + others[first : first + rivals]):
            if (earlier := results.setdefault(result.contender.label, result)) is not result:
                earlier.seconds += result.seconds
                earlier.idle += result.idle
                earlier.failure = earlier.failure or result.failure
    return list(results.values())


def _attempt(turn: Callable[[Team, Result], object], team: Team, result: Result) -> None:
    """A contender that fails leaves the race, and the others go on."""
    if result.failure:
        return
    try:
        turn(team, result)
    except (RankError, OSError) as error:
        result.failure = str(error)
        team.stop()


def _finish_step(team: Team, result: Result) -> list[Timeline]:
    replies = team.replies()
    if losses := [each.loss for each in replies if each.loss is not None]:
        result.losses.append(statistics.mean(losses))
    return [each.timeline for each in replies]
