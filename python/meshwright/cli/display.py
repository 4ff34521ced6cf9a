"""What the commands print: a run's progress, and the findings of checks."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from meshwright.train.events import AlreadyFinished, Event, Finished, Started, StepMetrics
from meshwright.train.health import Finding
from meshwright.train.settings import TrainSettings
from meshwright.train.verify import describe_layout

# The most lines of progress that a run writes to a pipe or a file, besides the first step's.
_PLAIN_LINES = 100


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that a run prints to, and the run has yet to save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class TrainingDisplay:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        # Names and paths are the user's: brackets and colons in them mean nothing.
        self._console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("first step", total=settings.steps)
        self._first: StepMetrics | None = None
        self._last_loss = self._seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_bar()

    def show_loading(self) -> None:
        if self._console.is_interactive:
            self._console.print("Loading the model and the data...", style="dim")

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._show_start(event)
            case StepMetrics():
                self._show_step(event)
            case Finished():
                self._show_finish(event)
            case AlreadyFinished():
                self._console.print(
                    f"This run is already finished: its model, after {event.steps} steps, is in "
                    f"{event.model_folder}. Ask for more --steps to continue it."
                )

    def show_stopping(self) -> None:
        """It is called by a signal handler, which must not enter a print that is under way."""
        below_the_bar = b"\n" if self._console.is_interactive else b""
        with suppress(OSError):
            os.write(2, below_the_bar + b"Saving after this step. Ctrl-C now stops at once.\n")

    def _show_start(self, event: Started) -> None:
        settings = self._settings
        self._console.print(
            f"Model   {settings.model}: {event.parameters:,} parameters\n"
            f"Data    {settings.data}: {event.data_tokens:,} tokens\n"
            f"Steps   {settings.steps} of {settings.batch_size} x {settings.seq_len} tokens: "
            f"{event.epochs:,.3f} epochs\n"
            f"Ranks   {event.ranks} on {event.device}, {event.precision}, "
            f"{describe_layout(settings.strategy)}"
        )
        if event.checkpoint is not None:
            self._console.print(f"Resumed after step {event.steps_done}, from {event.checkpoint}")
        for note in event.notes:
            self._console.print(f"Note    {note}")
        if self._console.is_interactive:
            self._bar.update(self._task, completed=event.steps_done)
            self._bar.start()

    def _show_step(self, event: StepMetrics) -> None:
        steps = self._settings.steps
        first = self._first = self._first or event
        self._last_loss = event.loss
        self._seconds += event.tokens / event.tokens_per_s
        left = _duration(self._seconds / (event.step - first.step + 1) * (steps - event.step))
        line = (
            f"step {event.step}/{steps}  loss {event.loss:.3f}  "
            f"{event.tokens_per_s:,.0f} tokens/s  {left} left"
        )
        if event.skipped:
            line += "  skipped"
        if self._console.is_interactive:
            self._bar.update(self._task, completed=event.step, description=line)
        elif event.step in (first.step, steps) or event.step % -(-steps // _PLAIN_LINES) == 0:
            self._console.print(line)

    def _show_finish(self, event: Finished) -> None:
        self._stop_bar()
        state = event.state
        if self._first is not None:
            self._console.print(
                f"Loss    {self._first.loss:.3f} at step {self._first.step}, {self._last_loss:.3f} "
                f"at step {state.batches}, {_duration(self._seconds)} later; "
                f"{state.tokens:,} tokens in all"
            )
        if state.skipped_steps:
            self._console.print(
                f"Skipped {state.skipped_steps} of {state.batches} steps, whose gradients were "
                "not finite"
            )
        self._console.print(f"Saved   {event.model_folder}")

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def print_finding(finding: Finding) -> None:
    print(f"{finding.subject:<16} {finding.detail}", flush=True)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
