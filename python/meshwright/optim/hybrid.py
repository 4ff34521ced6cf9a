"""Adam, SGD and LAMB that run one fused kernel on whichever device a parameter rests.

They work alone, like any torch optimizer, and Adam's and SGD's state dicts pass to and from
torch's. Half parameters are rounded stochastically and have bf16 state.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from meshwright.errors import UnsupportedError
from meshwright.ops import native
from meshwright.optim import fused


class _Hybrid(torch.optim.Optimizer):
    rule: ClassVar[fused.Rule]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not all(map(self._has_kernel, self.param_groups)):
            self._step_unfused()
            return loss
        first = 0
        for group in self.param_groups:
            segments = [
                fused.Segment(
                    parameter, parameter.contiguous(), gradient.contiguous(), None, number
                )
                for number, parameter in enumerate(group["params"], first)
                if (gradient := parameter.grad) is not None
            ]
            first += len(group["params"])
            for call in fused.prepare(self.rule, group, self.state, segments):
                call()
            for segment in segments:
                if segment.weight is not segment.parameter:
                    segment.parameter.copy_(segment.weight)
            torch.autograd.graph.increment_version([segment.parameter for segment in segments])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch casts state to its parameter's type, and in fp16 small second moments vanish.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                if parameter.dtype == torch.float16 and fused.has_kernel(group):
                    for name, value in state_dict["state"].get(key, {}).items():
                        self.state[parameter][name] = torch.as_tensor(value).clone()

    def _has_kernel(self, group: fused.Group) -> bool:
        gradients = (each.grad for each in group["params"] if each.grad is not None)
        return fused.has_kernel(group) and native.accepts(*filter(Tensor.numel, gradients))

    def _step_unfused(self) -> None:
        # Unwrapped, so that step hooks do not run twice.
        inspect.unwrap(super().step.__func__)(self)  # type: ignore[attr-defined]


class HybridAdam(_Hybrid, torch.optim.Adam):
    """A drop-in for `torch.optim.AdamW`, but for `weight_decay`, whose default is 0.

    `adamw_mode=False` adds the decay to the gradient, as `torch.optim.Adam` does. What the kernel
    lacks (`amsgrad`, `maximize`, fp64) runs torch's own step.
    """

    rule = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        adamw_mode: bool = True,
        foreach: bool | None = None,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        del foreach, fused  # they choose among torch's kernels
        options.setdefault("decoupled_weight_decay", adamw_mode)
        torch.optim.Adam.__init__(self, params, lr, betas, eps, weight_decay, amsgrad, **options)


class HybridSGD(_Hybrid, torch.optim.SGD):
    """A drop-in for `torch.optim.SGD`. With `dampening` or `maximize` it runs torch's own step."""

    rule = "sgd"

    def __init__(self, *args: Any, **options: Any) -> None:
        # With `fused`, GradScaler would leave unscaling to torch's kernel, which does not run.
        options.update(foreach=None, fused=None)
        torch.optim.SGD.__init__(self, *args, **options)


class HybridLamb(_Hybrid):
    """LAMB (You et al., 2020): AdamW's direction, scaled so that each tensor moves by `lr` times
    its own norm. Where either norm is zero, the direction is not scaled."""

    rule = "lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError(
                f"LAMB needs lr, eps and weight_decay of at least 0 and betas in [0, 1), "
                f"not lr={lr}, eps={eps}, weight_decay={weight_decay}, betas={betas}."
            )
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "bias_correction": bias_correction})

    def _step_unfused(self) -> None:
        raise UnsupportedError("HybridLamb takes dense fp32, bf16 and fp16 gradients only.")


def rule_of(optimizer: torch.optim.Optimizer) -> fused.Rule | None:
    """The kernel that does what `optimizer.step` would do now, if there is one."""
    step = inspect.unwrap(type(optimizer).step)
    if not all(map(fused.has_kernel, optimizer.param_groups)):
        return None
    if isinstance(optimizer, _Hybrid) and step is inspect.unwrap(_Hybrid.step):
        return optimizer.rule
    if step is inspect.unwrap(torch.optim.Adam.step):  # AdamW's too
        return "adam"
    return "sgd" if step is inspect.unwrap(torch.optim.SGD.step) else None
