"""Steps the user's optimizer on this rank's segments.

The optimizer keeps its groups and the model's parameters in them, so schedulers and the user's own
changes work as ever. `optimizer.state[parameter]` holds the state of this rank's segment.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.errors import UnsupportedError
from meshwright.mesh import Grid, Share
from meshwright.ops import accumulate, round_stochastically
from meshwright.ops.memory import long_lived_zeros
from meshwright.optim import fused
from meshwright.optim.fused import Segment
from meshwright.optim.hybrid import HybridAdam, rule_of

# Each element's update depends on that element alone, so any split of a tensor gives the same.
_ELEMENTWISE = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]
# The optimizers of these modules look at one tensor at a time.
_TENSORWISE = "torch.optim.", "transformers.optimization"


def check_optimizer(
    optimizer: Optimizer, parameters: Iterable[Tensor], shards: int, tp: int, pp: int
) -> None:
    """Refuses an optimizer that would not take the steps that it takes in one plain process."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, not a {name}.")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise UnsupportedError(
            f"{name} needs a closure or sparse gradients, and the engine has neither. "
            "Use an optimizer of dense gradients, such as HybridAdam."
        )
    known = [HybridAdam, *(getattr(torch.optim, kind) for kind in _ELEMENTWISE)]
    splits = inspect.unwrap(type(optimizer).step) in [inspect.unwrap(kind.step) for kind in known]
    if shards * tp > 1 and not splits:
        raise UnsupportedError(
            f"{name} is not known to update each element on its own, so it cannot step on the "
            f"slices that each of {shards * tp} ranks has. Use zero=0 and tp=1, where it gets "
            "whole tensors, or an elementwise optimizer such as HybridAdam, or HybridLamb."
        )
    if pp > 1 and not splits and not type(optimizer).step.__module__.startswith(_TENSORWISE):
        raise UnsupportedError(
            f"{name} is not known to update each tensor on its own, and a pipeline's stage shows "
            "it only some of them. Use pp=1, or an optimizer of torch.optim."
        )
    managed = set(parameters)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _require_managed(parameter, parameter in managed)


def _require_managed(parameter: Tensor, managed: bool) -> None:
    if not managed:
        raise UnsupportedError(
            f"The optimizer has a tensor of shape {tuple(parameter.shape)} that is no parameter of "
            "the model, so its gradient would not be summed over ranks. Register it in the model "
            "before calling initialize, and build the optimizer from that same model."
        )


class ShardedOptimizer:
    """`segments` covers this rank's trainable parameters, and `shares` all of the model's."""

    def __init__(
        self,
        optimizer: Optimizer,
        segments: Sequence[Segment],
        shares: Mapping[Tensor, Share],
        grid: Grid,
    ) -> None:
        self.optimizer = optimizer
        self._parameters = set(shares)
        self._grid, self._segments = grid, {each.parameter: each for each in segments}
        self._steps = 0
        self._inside_step: Callable[[], None] | None = None
        for parameter in optimizer.state.keys() - {each.parameter for each in segments}:
            if grid.stages.rank not in shares[parameter].stages:
                del optimizer.state[parameter]
        for segment in segments:
            state = optimizer.state.get(segment.parameter, {})
            _cut_state(state, segment, shares[segment.parameter], grid.tensor.rank)

        weak_self = weakref.proxy(self)
        self._hook = optimizer.register_step_pre_hook(lambda *_: weak_self._before_step())
        hooks = [self._hook, optimizer.register_load_state_dict_pre_hook(_refuse_loading)]
        if grid.shards.size * grid.model_host.size > 1:
            hooks.append(optimizer.register_state_dict_pre_hook(_refuse_saving))
        for hook in hooks:
            weakref.finalize(self, hook.remove)

    def allocate(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """Zeros for one value of state for each element of the parameter's segment, where this
        rank keeps such state."""
        weight = self._segments[parameter].weight
        return long_lived_zeros(weight.shape, dtype, weight.device)

    def step(self, segments: Sequence[Segment], gradient_scale: Tensor) -> None:
        """Updates `segments` from their gradients times `gradient_scale`, unless that is NaN.

        The fused kernels decide that on the device. For other optimizers the host waits to see.
        """
        by_parameter = {id(segment.parameter): segment for segment in segments}
        groups = [self._segments_of(group, by_parameter) for group in self.optimizer.param_groups]
        try:
            if rule := rule_of(self.optimizer):
                # torch's step finds no gradients and does nothing. It is called for its hooks, and
                # because schedulers watch for it. The update runs after the user's own pre-hooks.
                hooks = self.optimizer._optimizer_step_pre_hooks
                hooks[self._hook.id] = hooks.pop(self._hook.id)
                self._inside_step = partial(self._step_fused, rule, groups, gradient_scale)
                self.optimizer.step()
            elif not gradient_scale.isnan():
                self._inside_step = lambda: None
                self._step_on_views(groups, gradient_scale)
        finally:
            self._inside_step = None

    def _before_step(self) -> None:
        if self._inside_step is None:
            raise UnsupportedError(
                "optimizer.step() would find no gradients, because the engine holds them. "
                "Call engine.step()."
            )
        self._inside_step()

    def _segments_of(self, group: fused.Group, segments: Mapping[int, Segment]) -> list[Segment]:
        found = []
        for parameter in group["params"]:
            if id(parameter) in segments:
                found.append(segments[id(parameter)])
            else:
                _require_managed(parameter, parameter in self._parameters)
        return found

    def _step_fused(self, rule: fused.Rule, groups: list[list[Segment]], scale: Tensor) -> None:
        optimizer = self.optimizer
        for group, segments in zip(optimizer.param_groups, groups, strict=True):
            fused.update(rule, group, optimizer.state, segments, scale, self._sum_norms)

    def _sum_norms(self, squares: Tensor) -> None:
        """LAMB takes a ratio of norms, so an unsplit tensor may be counted tp times."""
        self._grid.shards.all_reduce(squares)
        self._grid.tensor.all_reduce(squares)

    def _step_on_views(self, groups: list[list[Segment]], scale: Tensor) -> None:
        """Lends the optimizer fp32 stand-ins for its parameters, for the length of one step."""
        optimizer, state = self.optimizer, self.optimizer.state
        originals = [group["params"] for group in optimizer.param_groups]
        lent = [
            [(segment, _stand_in(segment, scale)) for segment in segments if segment.weight.numel()]
            for segments in groups
        ]
        pairs = [pair for group in lent for pair in group]
        optimizer.state = defaultdict(dict, {view: state[each.parameter] for each, view in pairs})
        try:
            for group, members in zip(optimizer.param_groups, lent, strict=True):
                group["params"] = [view for _, view in members]
            optimizer.step()
        finally:
            state.update({each.parameter: optimizer.state[view] for each, view in pairs})
            optimizer.state = state
            for group, parameters in zip(optimizer.param_groups, originals, strict=True):
                group["params"] = parameters

        self._steps += 1
        for segment, view in pairs:
            if segment.copy is not None:
                segment.copy.copy_(view)
            elif segment.weight.dtype != torch.float32:
                round_stochastically(
                    segment.weight, view, segment.number, segment.offset, self._steps
                )


def reconcile(master: Tensor, copy: Tensor) -> None:
    """Takes into `master` the elements of its half `copy` that the user has changed in place."""
    torch.where(master.to(copy.dtype) == copy, master, copy, out=master)


def _stand_in(segment: Segment, scale: Tensor) -> Tensor:
    if segment.copy is not None:
        reconcile(segment.weight, segment.copy)
    accumulate(segment.gradient, segment.gradient, scale, add=False)
    view = segment.weight.detach().float()
    view.grad = segment.gradient
    return view


def _cut_state(state: fused.State, segment: Segment, share: Share, tp_rank: int) -> None:
    """Keeps this rank's part of state that was there before: Adagrad's, or a resumed run's."""
    weight = segment.weight
    for name, value in state.items():
        if not isinstance(value, Tensor) or name == "step":
            continue
        if value.shape == share.shape:
            value = share.split.take(value, tp_rank) if share.split else value
            part = value.flatten()[segment.offset :][: weight.numel()]
            state[name] = part.reshape(weight.shape).to(weight.device, torch.float32, copy=True)
        elif value.dim() > 0:
            state[name] = value.to(weight.device)


def _refuse_loading(*_: object) -> None:
    raise UnsupportedError(
        "optimizer.load_state_dict() would round the state to the half weights' type and undo its "
        "sharding. Load the state before calling initialize."
    )


def _refuse_saving(*_: object) -> None:
    raise UnsupportedError(
        "optimizer.state_dict() would hold only this rank's slice of the state. Use "
        "engine.save_optimizer or engine.save_checkpoint."
    )
