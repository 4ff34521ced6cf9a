"""Ctrl-C and SIGTERM as requests to stop, which a run answers between two steps."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

STOPPING = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the job. The message is complete."""

    def __init__(self, number: int, message: str = "Interrupted. All ranks are stopped.") -> None:
        super().__init__(number, message)
        self.number, self.message = number, message

    @property
    def status(self) -> int:
        """What a shell reports for a process that the signal has ended."""
        return 128 + self.number


class StopRequest:
    """The first signal that a rank has received."""

    def __init__(self) -> None:
        self.number = 0

    def receive(self, number: int) -> None:
        """SIGTERM often comes twice, from a scheduler and from the launcher, and so never hurries.

        torchrun passes a second Ctrl-C on as SIGTERM.
        """
        is_ctrl_c = number == signal.SIGINT or "TORCHELASTIC_RUN_ID" in os.environ
        if self.number == signal.SIGINT and is_ctrl_c:
            os._exit(128 + signal.SIGINT)  # an exception would wait for the save
        self.number = self.number or number


@contextmanager
def on_stop_signals(receive: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in STOPPING:
            stack.enter_context(handling(number, lambda number, frame: receive(number)))
        yield


@contextmanager
def handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
