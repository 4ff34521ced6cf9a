"""Lanes, which run communication beside computation: inline, on a thread or on a CUDA stream."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from meshwright.comm.waits import Wait, lane_workers

Task = Callable[[], object]


class Pending:
    """Work that was submitted to a lane."""

    def wait(self) -> None:
        """Orders the caller after this work, and so after all that was submitted before it."""


class Lane:
    """Runs closures after the work issued so far, in submission order. This one does so inline."""

    overlaps = False

    def submit(self, function: Task) -> Pending:
        """Schedules `function`, and keeps it and the tensors it holds alive until it has run."""
        function()
        return Pending()

    def wait(self) -> None:
        """Orders the caller after everything submitted so far."""


class _ThreadPending(Pending):
    def __init__(self) -> None:
        self.done = threading.Event()
        self.error: BaseException | None = None

    def wait(self) -> None:
        if not self.done.is_set():
            with Wait():
                self.done.wait()
        if self.error is not None:
            raise self.error


_Queue = queue.SimpleQueue[tuple[Task, _ThreadPending] | None]


def _next_task(tasks: _Queue) -> tuple[Task, _ThreadPending] | None:
    with Wait():
        return tasks.get()


def _serve(tasks: _Queue) -> None:
    # After a failure nothing more runs: later collectives would pair with the wrong ones of peers.
    error: BaseException | None = None
    while (task := _next_task(tasks)) is not None:
        function, pending = task
        try:
            if error is None:
                function()
        except BaseException as raised:
            error = raised
        del task, function  # frees the closure's tensors before anyone is told that it is done
        pending.error = error
        pending.done.set()


class ThreadLane(Lane):
    """Runs closures on one worker thread. Once one has raised, every later wait raises too."""

    overlaps = True

    def __init__(self) -> None:
        self._tasks = _Queue()
        self._last = Pending()
        # A daemon, so that a rank which fails exits at once and its peers learn of it.
        self._worker = threading.Thread(target=_serve, args=(self._tasks,), daemon=True)
        lane_workers.add(self._worker)
        self._worker.start()
        weakref.finalize(self, self._tasks.put, None)

    def submit(self, function: Task) -> Pending:
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def run_in_callers_mode() -> None:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                function()

        self._last = pending = _ThreadPending()
        self._tasks.put((run_in_callers_mode, pending))
        return pending

    def wait(self) -> None:
        if threading.current_thread() is not self._worker:
            self._last.wait()


class _StreamPending(Pending):
    def __init__(self, function: Task, stream: torch.cuda.Stream) -> None:
        self.function: Task | None = function
        self.origin = torch.cuda.current_stream(stream.device)
        self.done = stream.record_event()

    def wait(self) -> None:
        current = torch.cuda.current_stream(self.origin.device)
        current.wait_event(self.done)
        if current == self.origin:
            self.function = None


class StreamLane(Lane):
    """Issues closures on a side stream. Nothing here blocks the host.

    torch hands a freed tensor's memory straight back to the stream that allocated it. So a closure
    is kept until the submitting stream has waited for it, or the side stream is past it.
    """

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._in_flight: deque[_StreamPending] = deque()

    def submit(self, function: Task) -> Pending:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            function()
        pending = _StreamPending(function, self._stream)
        if not torch.cuda.is_current_stream_capturing():
            while self._in_flight and self._in_flight[0].done.query():
                self._in_flight.popleft().function = None
        self._in_flight.append(pending)
        return pending

    def wait(self) -> None:
        for pending in self._in_flight:
            pending.wait()
        self._in_flight = deque(kept for kept in self._in_flight if kept.function is not None)
