"""Where to cut a sequence of calls, so that the slowest chunk is as fast as it can be."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

_SLACK = 1.01  # chunks this close to the slowest one count as equally fast


def balance(costs: Sequence[int], traffic: Mapping[int, int], chunks: int) -> list[int]:
    """The chunk of each call. A cut may come before call i if `traffic[i]` says what it costs."""
    sums = [0, *accumulate(costs)]
    places = [0, *sorted(traffic), len(costs)]

    def cheapest(extend: Callable[[float, int, int], float]) -> tuple[float, list[int]]:
        """The least score, where `extend(score, start, stop)` is that with one more chunk."""
        best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for _ in range(chunks):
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

    _, stops = cheapest(evenness)
    return [sum(stop <= index for stop in stops) for index in range(len(costs))]
