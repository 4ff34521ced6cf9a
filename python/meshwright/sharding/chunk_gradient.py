"""One chunk's fp32 gradient, on its way from each rank's backward to the rank that owns it.

Backward adds to `local`. `scatter` moves what is there to the shards of its owners, and
`replicate` sums each shard over its replicas, which include the other stages of a tie and the
tensor-parallel ranks of whatever those do not split. Both are linear, and more may be added after
either: doing them again then counts every contribution exactly once. So reducing too early costs
time, and never correctness.
"""

import torch

from meshwright.comm import Lane, Pending
from meshwright.ops.gradients import Destination
from meshwright.ops.memory import long_lived_zeros
from meshwright.optim import Segment
from meshwright.sharding.chunk import Chunk
from meshwright.sharding.layout import Slot


class ChunkGradient:
    """If `transient` (ZeRO-2), `local` exists only from the first contribution until `scatter`.
    Otherwise it always does, and the shard is a slice of it."""

    def __init__(self, chunk: Chunk, transient: bool, lane: Lane) -> None:
        self.chunk = chunk
        self._transient, self._lane = transient, lane
        size = chunk.owned.stop - chunk.owned.start if transient else len(chunk.weights)
        storage = long_lived_zeros((size,), torch.float32, chunk.weights.device)
        self._local = None if transient else storage
        self.shard = storage if transient else storage[chunk.owned]
        self._destinations: dict[Slot, Destination] = {}
        self._pending = Pending()
        self.clear()

    def clear(self) -> None:
        """Forgets the gradient. No memory is touched: the next contribution overwrites it."""
        self._pending.wait()
        self.dirty = self.scattered = self.replicated = False
        if self._transient:
            self._release()
        for destination in self._destinations.values():
            destination.filled = False

    @property
    def unsettled(self) -> bool:
        return self.dirty or (self.scattered and not self.replicated)

    def segment(self, slot: Slot) -> Segment:
        """What the optimizer needs to update this rank's part of `slot`."""
        chunk = self.chunk
        weight, copy = chunk.owned_part(chunk.weights[chunk.owned], slot), None
        if chunk.master is not None:
            weight, copy = chunk.owned_part(chunk.master, slot), weight
        gradient = chunk.owned_part(self.shard, slot)
        number, offset = slot.share.number, chunk.owned_offset(slot)
        return Segment(slot.parameter, weight, gradient, copy, number, offset)

    def open(self, slot: Slot) -> Destination:
        """Where to add to the gradient of `slot`."""
        if not self.dirty:
            self._reopen()
        if slot not in self._destinations:
            assert self._local is not None
            self._destinations[slot] = Destination(self.chunk.view(self._local, slot))
        return self._destinations[slot]

    def scatter(self) -> Pending:
        """Sums `local` over the shard group. A rank that has nothing for a slot brings zeros."""
        for destination in map(self.open, self.chunk.slots):
            destination.fill()
        self._unreplicate()
        local, add = self._local, self._transient and self.scattered
        assert local is not None
        shards, shard = self.chunk.shards, self.shard
        self._pending = self._lane.submit(
            lambda: shards.reduce_scatter(shard, local, accumulate=add)
        )
        self.dirty, self.scattered = False, True
        if self._transient:
            self._release()
        return self._pending

    def replicate(self) -> None:
        """After `scatter`, sums the shard over its replicas."""
        self._unreplicate()
        replicas, shard = self.chunk.replicas, self.shard
        self._pending = self._lane.submit(lambda: replicas.all_reduce(shard))
        self.replicated = True

    def _reopen(self) -> None:
        self.dirty = True
        if self._transient:
            self._local = torch.empty_like(self.chunk.weights, dtype=torch.float32)
        elif self.scattered:
            # The other shards' slices have gone to their owners, and must not go again.
            self._pending.wait()
            assert self._local is not None
            self._local[: self.chunk.owned.start].zero_()
            self._local[self.chunk.owned.stop :].zero_()
            self._unreplicate()

    def _unreplicate(self) -> None:
        """Leaves the replicas' sum with the first of them alone."""
        if self.replicated and self.chunk.replicas.rank > 0:
            self._pending.wait()
            self.shard.zero_()
        self.replicated = False

    def _release(self) -> None:
        self._local = None
        self._destinations = {}
