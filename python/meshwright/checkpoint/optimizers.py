"""An optimizer's groups and state under the parameters' names, whatever the layout.

State with a value for each element is cut like its parameter. The rest, such as step counts and
Adafactor's factors, is small, and the same on all ranks that have it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from meshwright.checkpoint.models import fill_run
from meshwright.checkpoint.reading import Source
from meshwright.checkpoint.values import encode
from meshwright.optim import ShardedOptimizer
from meshwright.optim.hybrid import rule_of
from meshwright.sharding import Parameters

_ALIASES = {"AdamW": "Adam", "HybridAdam": "Adam", "HybridSGD": "SGD"}
# What a group keeps when it is loaded: its members, and its choice among torch's kernels.
_KEPT = ("params", "param_names", "foreach", "fused", "capturable")


@dataclass(frozen=True)
class OptimizerState:
    """What was saved. A group's "params" are names, and the state goes by name and then by key."""

    groups: list[dict[str, Any]]
    elementwise: Mapping[str, Mapping[str, Source]]
    small: Mapping[str, Mapping[str, Any]]


def kind_of(optimizer: Optimizer) -> str:
    """Optimizers of one kind can take over from each other."""
    return _ALIASES.get(type(optimizer).__name__, type(optimizer).__name__)


def is_elementwise(key: str, value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and key != "step"


def named_groups(optimizer: Optimizer, parameters: Parameters) -> list[dict[str, Any]]:
    return [
        group | {"params": [parameters.shares[each].name for each in group["params"]]}
        for group in optimizer.param_groups
    ]


def describe(
    optimizer: Optimizer, parameters: Parameters, runs: Mapping[Tensor, Tensor]
) -> tuple[dict[Tensor, dict[str, Tensor]], dict[str, Any]]:
    """The state that goes with `runs`: the elementwise by parameter, the small as JSON by name."""
    elementwise, small = {}, {}
    for parameter, run in runs.items():
        if state := optimizer.state.get(parameter):
            name = parameters.shares[parameter].name
            cut = {key: each for key, each in state.items() if is_elementwise(key, each, run.shape)}
            rest = {key: each for key, each in state.items() if key not in cut}
            elementwise[parameter], small[name] = cut, encode(rest, f"optimizer.state[{name}]")
    return elementwise, small


def mismatches(optimizer: Optimizer, parameters: Parameters, saved: OptimizerState) -> list[str]:
    def places(groups: list[dict[str, Any]]) -> dict[str, str]:
        numbered = enumerate(groups)
        return {name: f"group {number}" for number, group in numbered for name in group["params"]}

    if (count := len(saved.groups)) != len(optimizer.param_groups):
        return [f"the optimizer has {count} groups there and {len(optimizer.param_groups)} here"]
    ours, theirs = places(named_groups(optimizer, parameters)), places(saved.groups)
    return [
        f"{name} is in {theirs.get(name, 'no group')} of the optimizer there and in "
        f"{ours.get(name, 'none')} here"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def restore(
    sharded: ShardedOptimizer,
    parameters: Parameters,
    runs: Mapping[Tensor, Tensor],
    trainable: Collection[Tensor],
    saved: OptimizerState,
) -> None:
    """Fills the tensors that the optimizer has already, where it can."""
    optimizer = sharded.optimizer
    for group, settings in zip(optimizer.param_groups, saved.groups, strict=True):
        group.update({key: value for key, value in settings.items() if key not in _KEPT})
    has_kernel = rule_of(optimizer) is not None
    for parameter in trainable:
        name, run = parameters.shares[parameter].name, runs[parameter]
        before = optimizer.state.pop(parameter, {})
        if name not in saved.small:
            continue
        state = optimizer.state[parameter]
        for key, value in saved.small[name].items():
            state[key] = _placed(value, torch.device("cpu") if key == "step" else run.device)
        for key, source in saved.elementwise.get(name, {}).items():
            dtype = source.dtype
            if has_kernel:
                dtype = torch.float32 if run.dtype == torch.float32 else torch.bfloat16
            elif isinstance(source, Tensor) and dtype.is_floating_point:
                dtype = torch.float32  # a plain process keeps state in its weights' type
            room = before.pop(key, None)
            if not (is_elementwise(key, room, run.shape) and room.dtype == dtype):
                room = sharded.allocate(parameter, dtype)
            fill_run(parameters, parameter, room, source)
            state[key] = room


def _placed(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(device, copy=True), value)
