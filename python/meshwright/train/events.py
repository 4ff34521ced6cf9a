"""What a training job reports as it goes. Rank 0 sends these; the command line shows them."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from meshwright.data import TrainState


@dataclass(frozen=True)
class Started:
    """The model and the data are ready, and the first step begins."""

    parameters: int
    data_tokens: int
    epochs: float
    ranks: int
    device: str
    precision: str
    steps_done: int
    checkpoint: Path | None  # that it resumes from
    notes: list[str]  # on what the user may not expect


@dataclass(frozen=True)
class StepMetrics:
    """One step: a line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    microbatches: int
    tokens_per_s: float
    skipped: bool

    def to_json(self) -> str:
        """JSON has no NaN or infinity, so those are written as null."""
        values = asdict(self).items()
        return json.dumps({key: value if math.isfinite(value) else None for key, value in values})


@dataclass(frozen=True)
class Finished:
    """The model is saved."""

    model_folder: Path
    state: TrainState


@dataclass(frozen=True)
class AlreadyFinished:
    """An earlier run has made all the steps, and saved the model."""

    model_folder: Path
    steps: int


Event = Started | StepMetrics | Finished | AlreadyFinished
