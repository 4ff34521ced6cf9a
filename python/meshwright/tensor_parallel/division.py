"""Deals heads, features and tokens out to ranks, evenly or not."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from meshwright.policies.table import Layout, Proportion

# fp8 and grouped products need widths that are multiples of this.
_FEATURE_ALIGNMENT = 16
# cuBLAS is fastest on such multiples. They are used where they cost under 2% in balance.
_TOKEN_ALIGNMENT = 64


def deal(count: int, hands: int, first: int = 0) -> list[range]:
    """`count` numbers from `first` on, in runs whose lengths differ by at most one."""
    bounds = (first + math.ceil(Fraction(count * hand, hands)) for hand in range(hands + 1))
    return [range(*pair) for pair in pairwise(bounds)]


def deal_tokens(count: int, ranks: int) -> list[range]:
    unit = _TOKEN_ALIGNMENT if count >= 50 * _TOKEN_ALIGNMENT * ranks else 1
    runs = deal(math.ceil(count / unit), ranks)
    return [range(run.start * unit, min(run.stop * unit, count)) for run in runs]


@dataclass(frozen=True)
class Division:
    """The query heads and the key-value heads of each rank."""

    queries: list[range]
    keys: list[range]  # ranks share one if they outnumber them

    @staticmethod
    def of_heads(heads: int, kv_heads: int, ranks: int) -> "Division":
        """Each rank gets whole groups of query heads, or a part of one group, so that the model's
        own code pairs them with the right keys."""
        group = heads // kv_heads
        if kv_heads >= ranks:
            keys = deal(kv_heads, ranks)
            return Division([range(run.start * group, run.stop * group) for run in keys], keys)
        queries = [
            run
            for head, sharing in enumerate(deal(ranks, kv_heads))
            for run in deal(group, len(sharing), first=head * group)
        ]
        return Division(queries, [range(run[0] // group, run[0] // group + 1) for run in queries])

    @staticmethod
    def of_features(width: int, ranks: int) -> "Division":
        """Aligned bundles of features take the place of heads. `width` is at least `ranks`."""
        bundle = math.gcd(width, _FEATURE_ALIGNMENT)
        while width // bundle < ranks:
            bundle //= 2
        return Division.of_heads(width // bundle, width // bundle, ranks)

    @property
    def heads(self) -> int:
        return self.queries[-1].stop

    @property
    def kv_heads(self) -> int:
        return self.keys[-1].stop

    def pieces(self, layout: Layout) -> int:
        return sum(self.heads if each == "q" else self.kv_heads for each in layout.sections)

    def ranges(self, layout: Layout, length: int) -> tuple[tuple[range, ...], ...]:
        """What each rank needs of a dim of that length, which is a multiple of `pieces`."""
        width = length // self.pieces(layout)
        return tuple(
            _merged(
                [range(run.start * width, run.stop * width) for run in self._runs(layout, rank)]
            )
            for rank in range(len(self.queries))
        )

    def fraction(self, proportion: Proportion, rank: int) -> Fraction:
        heads = Fraction(len(self.queries[rank]), self.heads)
        kv_heads = Fraction(len(self.keys[rank]), self.kv_heads)
        fractions = {"heads": heads, "kv_heads": kv_heads, "heads/kv_heads": heads / kv_heads}
        return fractions[proportion]

    def _runs(self, layout: Layout, rank: int) -> list[range]:
        """That rank's pieces. The sections span all heads once, or each of its groups in turn."""
        group = self.heads // self.kv_heads
        spans = [range(self.kv_heads)]
        if layout.by_head:
            spans = [range(head, head + 1) for head in self.keys[rank]]
        runs = []
        for keys in spans:
            offset = self.pieces(layout) // self.kv_heads * keys.start
            queries = range(keys.start * group, keys.stop * group)
            for section in layout.sections:
                span, own = (queries, self.queries) if section == "q" else (keys, self.keys)
                start, stop = max(span.start, own[rank].start), min(span.stop, own[rank].stop)
                runs.append(range(offset + start - span.start, offset + stop - span.start))
                offset += len(span)
        return runs


def _merged(runs: list[range]) -> tuple[range, ...]:
    merged = runs[:1]
    for run in runs[1:]:
        if run.start == merged[-1].stop:
            merged[-1] = range(merged[-1].start, run.stop)
        else:
            merged.append(run)
    return tuple(merged)
