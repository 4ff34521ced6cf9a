"""The package's parity harness, as the tests use it: with target counts that they work out apart
from the engine, and with clipping that is known to trigger."""

from collections.abc import Callable
from dataclasses import dataclass

from meshwright.testing import parity
from meshwright.testing.agreement import EXACT, assert_identical_on_all_ranks, assert_same
from meshwright.testing.parity import assert_replicas_identical, gradients_of, sgd, start

__all__ = [
    "EXACT",
    "Case",
    "assert_identical_on_all_ranks",
    "assert_replicas_identical",
    "assert_same",
    "check",
    "gradients_of",
    "own_loss",
    "plain_backward",
    "sgd",
    "start",
]


def own_loss(model, batch):
    """The model's loss, and the number of its targets."""
    output = model(**batch)
    labels = batch["labels"]
    shifted = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    count = (labels[:, 1:] if shifted else labels).ne(-100).sum()
    return output["loss"] if isinstance(output, dict) else output, int(count)


@dataclass(frozen=True)
class Case(parity.Case):
    plain_loss: Callable = own_loss


def plain_backward(model, batches, plain_loss=own_loss):
    return parity.plain_backward(model, batches, plain_loss)


def check(case, *args, **settings):
    """Returns the engine, after steps that each equal the plain process's. See `compare`."""
    outcome = parity.compare(case, *args, **settings)
    clip = settings.get("clip_grad_norm")
    assert clip is None or min(outcome.norms) > clip, "the case should make clipping trigger"
    return outcome.engine
