"""Where to cut a sequence of calls, to make the slowest chunk, and then the slowest stage, fast."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations, pairwise

_SLACK = 1.01  # chunks this close to the slowest one count as equally fast


def balance(costs: Sequence[int], traffic: Mapping[int, int], stage_of: Sequence[int]) -> list[int]:
    """The chunk of each call, where `stage_of` has each chunk's stage. A cut may come before call
    i if `traffic[i]` says what it costs."""
    sums = [0, *accumulate(costs)]
    places = [0, *sorted(traffic), len(costs)]

    def cheapest(extend: Callable[[float, int, int], float]) -> tuple[float, list[int]]:
        """The least score, where `extend(score, start, stop)` is that with one more chunk."""
        best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for _ in stage_of:
            best = {
                stop: min(
                    (extend(score, start, stop), [*stops, stop])
                    for start, (score, stops) in best.items()
                    if start < stop
                )
                for stop in places
                if stop > min(best)
            }
        return best[len(costs)]

    slowest, _ = cheapest(lambda score, start, stop: max(score, sums[stop] - sums[start]))

    def evenness(score: float, start: int, stop: int) -> float:
        cost = sums[stop] - sums[start]
        return math.inf if cost > slowest * _SLACK else score + (cost + traffic.get(stop, 0)) ** 2

    def heaviest_stage(stops: list[int]) -> float:
        chunks = [sums[stop] - sums[start] for start, stop in pairwise([0, *stops])]
        loads = [0] * len(stage_of)
        for stage, cost in zip(stage_of, chunks, strict=True):
            loads[stage] += cost
        return max(loads) if min(chunks) > 0 and max(chunks) <= slowest * _SLACK else math.inf

    # Where a stage has several chunks, a light one can make up for one that must be heavy.
    _, stops = cheapest(evenness)
    while True:
        shifted = min(_shifts(stops, places), key=heaviest_stage, default=stops)
        if heaviest_stage(shifted) * _SLACK >= heaviest_stage(stops):
            break
        stops = shifted
    return [sum(stop <= index for stop in stops) for index in range(len(costs))]


def _shifts(stops: list[int], places: list[int]) -> Iterator[list[int]]:
    """Each way to move a run of neighbouring cuts by one place."""
    indexes = list(map(places.index, stops))
    for first, end in combinations(range(len(stops)), 2):
        for step in (-1, 1):
            yield [places[at + step * (first <= cut < end)] for cut, at in enumerate(indexes)]
