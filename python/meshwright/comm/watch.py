"""Sees the faults that no single transport can, among the ranks of one host.

Whoever first learns that the job cannot go on posts the reason, and every wait on the host then
ends with it. So errors name the rank that failed first, not one that failed because of it. A thread
also posts an exception that nobody caught, and looks for ranks that wait for each other.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from meshwright.comm import waits
from meshwright.comm.notices import Notice, Notices
from meshwright.comm.waits import Wait

# In seconds.
_TICK = 0.25
_GRACE = 1.0  # for a wait to end by itself, or with a reason of its own
_DEADLOCK = 3.0  # far longer than a message is on its way
_LONGEST_PAUSE = 2.0  # after more, this process was stopped, and what it waited for may have come

_LONGEST_REASON = 1000


class Watch:
    """Until it is started it knows only of this rank's own faults."""

    def __init__(self) -> None:
        self._notices: Notices | None = None
        self._own = Notice()
        self._posting = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_ended: Callable[[int], bool] = lambda rank: False
        self._rank, self._process = 0, os.getpid()
        self._earlier_error = _uncaught_error()
        self._lacking_since: dict[Wait, float] = {}
        self._blocked_in: set[Wait] = set()

    def start(self, rank: int, notices: Notices, has_ended: Callable[[int], bool]) -> None:
        self._rank, self._notices, self._has_ended = rank, notices, has_ended
        self._thread = threading.Thread(target=self._run, name="meshwright-watch", daemon=True)
        self._thread.start()
        _running.append(self)

    def stop(self) -> None:
        if self._thread and self in _running and self._process == os.getpid():  # not after a fork
            _running.remove(self)
            self._stopping.set()
            self._thread.join()
            self._report_uncaught_error()
            self._notices = None  # the peers keep theirs of this rank

    def report(self, reason: str) -> str:
        """Says that the job cannot go on. Returns the first reason that any rank gave for that."""
        with self._posting:
            if (first := self._first_fault()) is None:
                self._post(fault=reason[:_LONGEST_REASON], fault_time=time.monotonic())
        return first.fault if first and first.fault else reason

    def verdict(self) -> str | None:
        """Why the calling thread should wait no longer, if there is a reason."""
        fault = self._settled_fault()
        return None if fault and threading.get_ident() in waits.outlasts_the_script() else fault

    def explain(self, ranks: Iterable[int], symptom: str) -> str:
        """Reports a transfer among `ranks` that broke off, and returns the likeliest reason."""
        ended = next(filter(self._has_ended, ranks), None)
        return self.report(symptom if ended is None else died(ended))

    def _run(self) -> None:
        while not self._stopping.wait(_TICK):
            self._report_uncaught_error()
            current = waits.current()
            self._report_ended_peers(current.values())
            self._report_deadlock(current)
            if any(wait.interrupt for wait in current.values()) and self._settled_fault():
                spared = waits.outlasts_the_script()
                for thread, wait in current.items():
                    if wait.interrupt and (thread not in spared or wait in self._lacking_since):
                        wait.interrupt()

    def _report_uncaught_error(self) -> None:
        error = _uncaught_error()
        at_a_prompt = hasattr(sys, "ps1") or sys.flags.interactive
        if error is not None and error is not self._earlier_error and not at_a_prompt:
            self._earlier_error = error
            words = filter(None, (type(error).__name__, str(error).partition("\n")[0]))
            self.report(f"rank {self._rank} raised {': '.join(words)}")

    def _report_ended_peers(self, current: Iterable[Wait]) -> None:
        """gloo hears of a death only from the peer it listens to, and not if that left a child."""
        now, earlier, self._lacking_since = time.monotonic(), self._lacking_since, {}
        for wait in current:
            if (ended := next(filter(self._has_ended, wait.needs), None)) is not None:
                self._lacking_since[wait] = since = earlier.get(wait, now)
                if now - since > _GRACE and not wait.is_moving_data:
                    self.report(died(ended))

    def _report_deadlock(self, current: dict[int, Wait]) -> None:
        for_peers = [wait for wait in current.values() if wait.peer is not None]
        if not (for_peers and waits.all_threads_blocked(current)):
            if self._blocked_in:
                with self._posting:
                    self._post(awaited=[])
            self._blocked_in = set()
            return
        now, own = time.monotonic(), self._own
        goes_on = set(for_peers) == self._blocked_in and now - own.blocked_until < _LONGEST_PAUSE
        self._blocked_in = set(for_peers)
        doing = " and ".join(map(_describe, for_peers))[:_LONGEST_REASON]
        if call := waits.engine_call():
            doing += f", within {call}"
        with self._posting:
            self._post(
                awaited=[wait.peer for wait in for_peers],
                doing=doing,
                blocked_from=own.blocked_from if goes_on else now,
                blocked_until=now,
            )
        if goes_on and (deadlock := find_deadlock(self._rank, self._all_notices())):
            self.report(deadlock)

    def _post(self, **changes: object) -> None:
        self._own = replace(self._own, **changes)  # type: ignore[arg-type]
        if self._notices is not None:
            self._notices.post(self._own)

    def _all_notices(self) -> dict[int, Notice]:
        return (self._notices.read() if self._notices else {}) | {self._rank: self._own}

    def _first_fault(self) -> Notice | None:
        faults = (notice for notice in self._all_notices().values() if notice.fault)
        return min(faults, key=lambda notice: notice.fault_time, default=None)

    def _settled_fault(self) -> str | None:
        first = self._first_fault()
        return first.fault if first and time.monotonic() - first.fault_time > _GRACE else None


_running: list[Watch] = []


def running_watch() -> Watch:
    """That of the latest launch. A rank that is alone on its host has one that never starts."""
    return _running[-1] if _running else Watch()


def died(rank: int) -> str:
    return f"rank {rank} died or left"


def find_deadlock(rank: int, notices: Mapping[int, Notice]) -> str | None:
    """Describes it, if all the ranks that `rank` waits for, directly or through others, have been
    blocked at the same time for long. A rank that is busy, or on another host, may yet free them.
    """
    involved, unvisited = {}, {rank}
    while unvisited:
        notice = notices.get(next_rank := unvisited.pop())
        if notice is None or not notice.awaited:
            return None
        involved[next_rank] = notice
        unvisited |= set(notice.awaited) - involved.keys()
    start = max(notice.blocked_from for notice in involved.values())
    if min(notice.blocked_until for notice in involved.values()) - start < _DEADLOCK:
        return None
    stories = "; ".join(f"rank {each} waits {involved[each].doing}" for each in sorted(involved))
    return f"deadlock: {stories}. Every rank must make the same calls in the same order"


def _describe(wait: Wait) -> str:
    return f"for rank {wait.peer} in {wait.call} among ranks {list(wait.among)}"


def _uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)
