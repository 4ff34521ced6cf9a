"""Runs a parameter group's update on the kernels, under torch's names for settings and state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from meshwright.ops import native
from meshwright.ops.memory import long_lived_zeros

Rule = Literal["adam", "sgd", "lamb"]
Group = dict[str, Any]
State = dict[str, Any]


@dataclass(slots=True)
class Segment:
    """The part of one parameter that this rank updates. It may be empty. All is contiguous."""

    parameter: Tensor  # the key of its optimizer state
    weight: Tensor  # what is updated: fp32, or a half that is rounded stochastically
    gradient: Tensor
    copy: Tensor | None  # the half weight that the model computes with, if `weight` is its master
    number: int  # with `offset`, its place in the parameter, this seeds stochastic rounding
    offset: int = 0
    allocate: Callable[[Sequence[int], torch.dtype], Tensor] | None = None  # zeros, for its state

    def new_state(self, dtype: torch.dtype) -> Tensor:
        if self.allocate is None:
            return long_lived_zeros(self.weight.shape, dtype, self.weight.device)
        return self.allocate(self.weight.shape, dtype)


def has_kernel(group: Group) -> bool:
    """Whether the kernels know all of the group's settings."""
    unknown = ("amsgrad", "dampening", "maximize", "differentiable")
    return not any(group.get(setting) for setting in unknown)


def prepare(
    rule: Rule,
    group: Group,
    states: defaultdict[Tensor, State],
    segments: Iterable[Segment],
    gradient_scale: Tensor | None = None,
    sum_over_shards: Callable[[Tensor], None] | None = None,
) -> list[Callable[[], None]]:
    """The calls that step `segments` on their gradients times `gradient_scale`, or not at all if
    that is NaN. They keep the group's settings as they are now, and any thread may make them.

    LAMB passes its norms to `sum_over_shards`, so every rank brings the same parameters in order.
    """
    moments = _moment_names(rule, group)
    tables = defaultdict(list)
    for segment in segments:
        weight, copy = segment.weight, segment.copy
        state = _prepared(states[segment.parameter], moments, segment)
        first, second, *_ = *(state[name] for name in moments), None, None
        row = weight, segment.gradient, first, second, copy, state["step"]
        types = weight.dtype, segment.gradient.dtype, None if copy is None else copy.dtype
        tables[weight.device, types].append((*row, segment.number, segment.offset))

    lr, decay = float(group["lr"]), group["weight_decay"]
    calls: list[Callable[[], None]] = []
    for (device, _), rows in tables.items():
        if rule == "sgd":
            settings = lr, group["momentum"], decay, group["nesterov"]
            calls.append(partial(native.run, "sgd", device, rows, gradient_scale, *settings))
            continue
        shared = rows, gradient_scale, lr, *map(float, group["betas"]), group["eps"], decay
        if rule == "adam":
            calls.append(
                partial(native.run, "adam", device, *shared, group["decoupled_weight_decay"])
            )
        else:
            calls.append(
                partial(_lamb, device, (*shared, group["bias_correction"]), sum_over_shards)
            )
    return calls


def _lamb(
    device: torch.device,
    arguments: tuple[Any, ...],
    sum_over_shards: Callable[[Tensor], None] | None,
) -> None:
    squares = torch.zeros(len(arguments[0]), 2, dtype=torch.float64, device=device)
    native.run("lamb_measure", device, *arguments, squares)
    if sum_over_shards is not None:
        sum_over_shards(squares)
    native.run("lamb_apply", device, *arguments, squares)


def _moment_names(rule: Rule, group: Group) -> tuple[str, ...]:
    if rule == "sgd":
        return ("momentum_buffer",) if group["momentum"] else ()
    return "exp_avg", "exp_avg_sq"


def _prepared(state: State, moments: tuple[str, ...], segment: Segment) -> State:
    """Creates what `state` lacks, and converts what another optimizer left there."""
    device = segment.weight.device
    dtype = torch.float32 if segment.weight.dtype == torch.float32 else torch.bfloat16
    step = state.get("step", 0)
    if not (isinstance(step, Tensor) and step.device == device and step.dtype == torch.float32):
        state["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
    for name in moments:
        value = state.get(name)
        if value is None:
            state[name] = segment.new_state(dtype)
        elif value.dtype != dtype or value.device != device or not value.is_contiguous():
            state[name] = segment.new_state(dtype).copy_(value)
    return state
