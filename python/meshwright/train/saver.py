"""Between two steps, all ranks agree on whether to save and whether to stop."""

import signal
import time
from concurrent.futures import Future

import torch

from meshwright.comm import Transport
from meshwright.engine import Engine
from meshwright.train.output import Output
from meshwright.train.progress import Progress
from meshwright.train.resuming import on_first_rank
from meshwright.train.settings import TrainSettings
from meshwright.train.signals import Interrupted, StopRequest

SECONDS_BETWEEN_SAVES = 300.0  # from the end of one, so that a slow disk cannot take all the time


class Saver:
    def __init__(
        self, engine: Engine, host: Transport, output: Output, settings: TrainSettings
    ) -> None:
        self._engine, self._host, self._output, self._settings = engine, host, output, settings
        self._saving: Future[None] | None = None
        self._saved_at = time.monotonic()
        self.stop = StopRequest()

    def after_step(self, progress: Progress) -> None:
        """Raises `Interrupted` once the step is saved, if any rank was asked to stop. A run that
        has made its last step finishes instead."""
        every, step = self._settings.save_every, progress.step
        is_written = self._saving is not None and self._saving.done()
        is_time = not self._saving and time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        votes = torch.tensor([self.stop.number, is_written, is_time], device="cpu")
        self._host.all_reduce(votes, "max")
        number, is_written, is_time = votes.tolist()

        if is_written:
            self._finish_saving()
        if step == self._settings.steps:
            if every != 0:
                self._save(progress, wait=True)
        elif number:
            self._save(progress, wait=True)
            raise Interrupted(
                number,
                f"Interrupted by {signal.Signals(number).name} after step {step}, which is saved "
                f"in {self._output.checkpoint(step)}. Run the same command to resume.",
            )
        elif is_time if every is None else every and step % every == 0:
            self._save(progress, wait=False)

    def _save(self, progress: Progress, wait: bool) -> None:
        """A save that is waited for needs no memory for a copy of the state."""
        self._finish_saving()
        on_first_rank(self._host, self._output, self._output.metrics.make_durable)
        folder, extra = self._output.checkpoint(progress.step), progress.to_json()
        self._saving = self._engine.save_checkpoint(folder, wait, extra, self._settings.keep)

    def _finish_saving(self) -> None:
        """A save that failed did so on every rank, and they all raise here."""
        if self._saving is not None:
            saving, self._saving = self._saving, None
            saving.result()
            self._saved_at = time.monotonic()
