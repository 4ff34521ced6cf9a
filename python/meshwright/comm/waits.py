"""What each thread of this process is waiting for. Transports and lanes write it; the watch reads.

A thread with no entry is busy.
"""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_LEASE = 1.0  # seconds for which a wait that must be renewed is believed

_waits: dict[int, "Wait"] = {}
lane_workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass(eq=False, slots=True)
class Wait:
    """As a context, it is the calling thread's entry. Ranks are numbered as in the world."""

    call: str = ""
    among: Sequence[int] = ()
    peer: int | None = None  # who has not come; None in a wait for another thread of this process
    needs: Sequence[int] = ()  # the ranks without which the call cannot end
    interrupt: Callable[[], None] | None = None  # ends the wait from another thread
    is_moving_data: bool = False  # everyone has come
    expires: float = float("inf")

    def __enter__(self) -> None:
        _waits[threading.get_ident()] = self

    def __exit__(self, *exception: object) -> None:
        _waits.pop(threading.get_ident(), None)


def renew(call: str, among: Sequence[int], peer: int, is_new: bool) -> None:
    """For a wait that polls, and so pays nothing while it is short. Its entry lapses by itself."""
    wait = _waits.get(threading.get_ident())
    if is_new or wait is None:
        wait = Wait(call, among, peer)
    wait.peer, wait.expires = peer, time.monotonic() + _LEASE
    _waits[threading.get_ident()] = wait


def current() -> dict[int, Wait]:
    """By the thread's identifier."""
    now = time.monotonic()
    return {thread: wait for thread, wait in _waits.copy().items() if wait.expires > now}


def all_threads_blocked(waits: dict[int, Wait]) -> bool:
    """Whether only a peer can get this process going again.

    Daemon threads, which libraries keep for progress bars and the like, are taken not to
    communicate.
    """
    for thread in threading.enumerate():
        if thread.daemon and thread not in lane_workers:
            continue
        wait = waits.get(thread.ident or 0)
        if wait.is_moving_data if wait else not _is_idle_in_a_pool(thread):
            return False
    return True


def outlasts_the_script() -> set[int | None]:
    """The threads that Python lets finish after an error, such as one that writes a checkpoint."""
    threads = set(threading.enumerate()) - {threading.main_thread()}
    return {thread.ident for thread in threads if not thread.daemon}


def engine_call() -> str | None:
    """The method of an engine that the main thread has called, if it is within one."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    names = [frame.f_code.co_qualname for frame, _ in frames]
    return next((name for name in reversed(names) if name.startswith("Engine.")), None)


def _is_idle_in_a_pool(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    place = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return place == ("concurrent.futures.thread", "_worker")
