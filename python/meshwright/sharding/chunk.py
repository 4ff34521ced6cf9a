"""A chunk: some parameters in one flat tensor, of which this rank owns one shard."""

import torch
from torch import Tensor

from meshwright.mesh import REPLICA_AXIS, Grid
from meshwright.ops.memory import long_lived_zeros
from meshwright.optim import reconcile
from meshwright.sharding.layout import Layout, Slot


class Chunk:
    def __init__(self, layout: Layout, grid: Grid) -> None:
        self.kind, self.slots = layout.kind, layout.slots
        self.number = self.slots[0].share.number  # the same on all ranks that have this chunk
        self.shards, self.replicas = grid.shards, grid.replicas(self.kind.stages, self.kind.split)
        # Whether it has replicas outside the data-parallel group, which keep their own time.
        self.reaches_out = self.replicas.size > grid.mesh.size(REPLICA_AXIS)
        size = layout.size(self.shards.size)
        length = size // self.shards.size
        self.owned = slice(self.shards.rank * length, (self.shards.rank + 1) * length)
        self.weights = long_lived_zeros((size,), self.kind.dtype, grid.device)
        self.master: Tensor | None = None
        if self.kind.has_master:
            self.master = long_lived_zeros((length,), torch.float32, grid.device)

    @property
    def precise(self) -> Tensor:
        """This rank's shard, in the best precision in which it is kept."""
        return self.weights[self.owned] if self.master is None else self.master

    @staticmethod
    def view(whole: Tensor, slot: Slot) -> Tensor:
        """The slot's part of a tensor that is laid out like the whole chunk."""
        return whole[slot.start : slot.stop].view(slot.shape)

    def owned_part(self, shard: Tensor, slot: Slot) -> Tensor:
        """The slot's part of a tensor that is laid out like this rank's shard. It has the
        parameter's shape if it is all of it, and is flat otherwise."""
        start, stop = (max(edge - self.owned.start, 0) for edge in (slot.start, slot.stop))
        part = shard[start:stop]
        return part.view(slot.shape) if len(part) == slot.shape.numel() else part

    def owned_offset(self, slot: Slot) -> int:
        """Where this rank's part starts in the slot's flattened parameter."""
        return max(self.owned.start - slot.start, 0)

    def take_in_edits(self) -> None:
        """Brings to the master what the user has changed in place in the half weights."""
        if self.master is not None:
            reconcile(self.master, self.weights[self.owned])

    def round_master(self) -> None:
        if self.master is not None:
            self.weights[self.owned].copy_(self.master)

    def share_update(self) -> None:
        """Gives every rank the shard that each has just updated."""
        self.shards.all_gather(self.weights, self.weights[self.owned])
