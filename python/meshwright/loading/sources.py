"""Where a lazy parameter's values come from, for the engine to read a rank's boxes of."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from meshwright.loading.digits import before_rounding
from meshwright.loading.files import StoredTensor
from meshwright.loading.history import Step, Value, fills_storage, steps_behind
from meshwright.loading.replay import Replay, maker_of, unrecorded
from meshwright.mesh.shares import Box


@dataclass(frozen=True, eq=False)
class Source:
    """The whole of a parameter, as it was when `source_of` was asked."""

    _value: Value
    _replay: Replay = field(default_factory=Replay)

    @property
    def shape(self) -> torch.Size:
        return self._value.layout.shape

    def read(self, boxes: Sequence[Box]) -> list[Tensor]:
        """Those boxes, each in CPU memory of its own. Their type may be wider than the parameter's.

        It holds the rows that the boxes span, or the whole tensor and what that is computed from.
        """
        if not boxes:
            return []
        with unrecorded(), torch.no_grad():
            value = before_rounding(self._value)
            step = maker_of(value)
            if step and isinstance(step.function, StoredTensor):
                return [step.function.read(box) for box in boxes]
            if not self.shape:
                return [self._replay.whole(value).clone() for _ in boxes]
            start, stop = min(box[0].start for box in boxes), max(box[0].stop for box in boxes)
            rows = self._replay.rows(value, slice(start, stop))
            parts = [rows[box[0].start - start : box[0].stop - start, *box[1:]] for box in boxes]
            if len(parts) == 1 and fills_storage(parts[0]):
                return parts
            return [part.clone(memory_format=torch.contiguous_format) for part in parts]

    @property
    def seeds(self) -> list[int]:
        """One for each random operation behind the values."""
        seeds = (self._replay.seeds.get(step, step.seed) for step in steps_behind(self._value))
        return [seed for seed in seeds if seed is not None]

    def with_seeds(self, seeds: Sequence[int]) -> "Source":
        """As on the rank whose source has those `seeds`, however this rank was seeded."""
        random = [step for step in steps_behind(self._value) if step.seed is not None]
        return replace(self, _replay=Replay(dict(zip(random, seeds, strict=False))))

    @property
    def fingerprint(self) -> str:
        """Equal on ranks that will read the same values."""
        places = {step: place for place, step in enumerate(steps_behind(self._value))}
        calls = [(step.function, step.args, step.kwargs) for step in places]
        digest = hashlib.sha256()
        with unrecorded():
            for each in tree_leaves((self._value, self.seeds, calls)):
                digest.update(_describe(each, places) + b"\0")
        return digest.hexdigest()[:16]


def _describe(leaf: object, places: dict[Step, int]) -> bytes:
    if isinstance(leaf, Tensor):
        return leaf.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, Value):
        layout, place = leaf.layout, leaf.step and places[leaf.step]
        leaf = place, layout.dtype, layout.shape, layout.stride(), layout.storage_offset()
    return str(getattr(leaf, "__name__", leaf)).encode()
