"""One step of `meshwright train`, which follows from the settings and the counts so far alone."""

import math
import time

from meshwright.data import RowStream, TrainState
from meshwright.engine import Engine
from meshwright.train.events import StepMetrics
from meshwright.train.settings import TrainSettings

_WARMUP_FRACTION = 0.1
_FINAL_LR_FRACTION = 0.1


def take_step(
    engine: Engine, stream: RowStream, state: TrainState, settings: TrainSettings
) -> StepMetrics:
    """Advances `state`. A skipped step does not advance the rate."""
    start = time.perf_counter()
    lr = settings.lr * lr_factor(state.batches - state.skipped_steps, settings.steps)
    assert engine.optimizer is not None
    for group in engine.optimizer.param_groups:
        group["lr"] = lr
    step = stream.step(state.rows, settings.batch_size)
    size = settings.rows_at_once(engine.dp_size)
    microbatches = step.microbatches(size, engine.dp_rank, engine.dp_size)
    result = engine.train_step(microbatches)
    state.advance(rows=len(step.rows), tokens=step.tokens, skipped=result.skipped)
    return StepMetrics(
        step=state.batches,
        loss=result.loss,
        grad_norm=result.grad_norm,
        lr=lr,
        tokens=step.tokens,
        microbatches=len(microbatches),
        tokens_per_s=step.tokens / (time.perf_counter() - start),
        skipped=result.skipped,
    )


def lr_factor(step: int, steps: int) -> float:
    """The share of the peak rate at `step`, from 0: a linear rise, then half a cosine."""
    warmup = math.ceil(_WARMUP_FRACTION * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step + 1 - warmup) / max(steps - warmup, 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * cosine


def pipeline_notes(settings: TrainSettings, dp_size: int) -> list[str]:
    """A warning, if there are too few micro-batches for all stages ever to work at once."""
    stages, rows = settings.strategy.pp, math.ceil(settings.batch_size / dp_size)
    count = math.ceil(rows / settings.rows_at_once(dp_size))
    if count >= stages:
        return []
    remedy = "a smaller micro_batch_size" if rows >= stages else "a larger batch_size"
    return [
        f"The {stages} stages mostly wait for each other, since a step has fewer micro-batches "
        f"than that ({count}). Use {remedy}."
    ]
