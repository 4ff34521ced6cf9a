"""Optimizers on the fused kernels, and the stepping of any optimizer on shards."""

from meshwright.optim.fused import Segment
from meshwright.optim.hybrid import HybridAdam, HybridLamb, HybridSGD
from meshwright.optim.loss_scale import LossScale
from meshwright.optim.sharded import Portion, ShardedOptimizer, check_optimizer, reconcile

__all__ = [
    "HybridAdam",
    "HybridLamb",
    "HybridSGD",
    "LossScale",
    "Portion",
    "Segment",
    "ShardedOptimizer",
    "check_optimizer",
    "reconcile",
]
