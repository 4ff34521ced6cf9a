"""`TrainSettings`: the one definition of the flags and TOML keys of `meshwright train`."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from meshwright.data import PYTHON_HELP, find_files
from meshwright.errors import UnsupportedError
from meshwright.strategy import Strategy

_SEED_LIMIT = 2**32


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """What to train, on what, and for how long."""

    model: str
    """A causal language model: its name on the Hugging Face hub, or its folder."""

    data: str
    """A UTF-8 text file, a folder of them, or python-help for Python's own help text."""

    output: Path
    """A new or empty folder, for metrics.jsonl and the finished model."""

    nproc: int = 1
    """Ranks to start on this machine. Under torchrun, leave it out."""

    steps: int = 60
    """Optimizer steps."""

    seq_len: int = 128
    """Tokens in a row."""

    batch_size: int = 8
    """Rows in a step, over all ranks."""

    micro_batch_size: int = 4
    """The most rows that a rank runs at once. Changes only speed and memory."""

    lr: float = 1e-4
    """The peak learning rate, reached after a tenth of the steps."""

    seed: int = 0
    """Seeds the order of the rows, and dropout."""

    strategy: Strategy = field(default_factory=lambda: Strategy(clip_grad_norm=1.0))

    def __post_init__(self) -> None:
        smallest = {"nproc": 1, "steps": 1, "seq_len": 2, "batch_size": 1, "micro_batch_size": 1}
        for name, least in smallest.items():
            if getattr(self, name) < least:
                raise UnsupportedError(f"{name}={getattr(self, name)} must be {least} or more.")
        if not 0 <= self.lr < math.inf:
            raise UnsupportedError(f"lr={self.lr} must be finite and not negative, such as 1e-4.")
        if not 0 <= self.seed < _SEED_LIMIT:
            raise UnsupportedError(f"seed={self.seed} must be from 0 to {_SEED_LIMIT - 1}.")

    @property
    def output_folder(self) -> Path:
        return self.output.expanduser()

    def check(self, world_size: int) -> None:
        """Refuse what can be refused without torch, the model or reading the data."""
        if self.nproc not in (1, world_size):
            raise UnsupportedError(
                f"nproc={self.nproc} was asked, but torchrun started {world_size} ranks. "
                "Leave nproc out under torchrun."
            )
        self.strategy.shard_count(self.strategy.dp_size(world_size))
        if self.data != PYTHON_HELP:
            find_files(self.data)
        _check_output(self.output_folder)


def _check_output(folder: Path) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        content = "an earlier run" if (folder / "metrics.jsonl").exists() else "other files"
        raise UnsupportedError(
            f"The output '{folder}' holds {content}, and nothing is ever overwritten. "
            "Give a new or empty folder."
        )
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UnsupportedError(
            f"The output '{folder}' cannot be written: '{existing}' is not a writable folder. "
            "Give a new or empty folder elsewhere."
        )
