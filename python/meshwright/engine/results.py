"""What a step returns. The numbers stay on the device until they are read."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class EvalResult:
    """Its numbers are the same on every rank."""

    _loss: Tensor
    outputs: list[Any] | None = field(default=None, kw_only=True)
    """With `return_outputs`, the model's for each of this rank's micro-batches. Under pp, only the
    stage where the model ends has any."""

    @property
    def loss(self) -> float:
        """The mean over all targets on all ranks. NaN if there were none."""
        return self._loss.item()

    def __repr__(self) -> str:
        return f"EvalResult(loss={self.loss})"


@dataclass(frozen=True, eq=False)
class StepResult(EvalResult):
    """Its numbers are the same on every rank."""

    _grad_norm: Tensor
    _skipped: Tensor

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients, before clipping."""
        return self._grad_norm.item()

    @property
    def skipped(self) -> bool:
        """Whether nothing was updated, because a gradient was not finite or there was no target."""
        return bool(self._skipped)

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss}, grad_norm={self.grad_norm}, skipped={self.skipped})"
