"""Divides a model's layers among ranks, as its policy says.

The backward of every collective is its transpose, and every rank back-propagates the whole loss. So
the group differentiates the loss times its size, and each rank holds a part of the gradient of
whatever is replicated. The engine sums those of whole parameters, and divides all by the size.
Any policy whose forward pass is right therefore has exact gradients.
"""

from meshwright.tensor_parallel.collectives import mean_gradient
from meshwright.tensor_parallel.outside import check_loss, check_outputs
from meshwright.tensor_parallel.planning import plan
from meshwright.tensor_parallel.regions import Plan

__all__ = ["Plan", "check_loss", "check_outputs", "mean_gradient", "plan"]
