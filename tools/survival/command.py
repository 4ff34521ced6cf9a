"""The `meshwright` command in a process group of its own, which can be watched and signalled."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch

from meshwright.cli import main
from meshwright.train import ranks

_SLOW_IMPORTS = [
    "meshwright.cli",
    "meshwright.train.job",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
]
_PATIENCE = 180.0  # seconds


class Command:
    """Unless it is `fresh`, it and its ranks are forked from a process that has imported torch
    and transformers once and for all, which is nearly all of a tiny run's cost."""

    def __init__(self, arguments: Sequence[object], fresh: bool = False) -> None:
        fresh = fresh or torch.cuda.is_available()  # CUDA does not survive a fork
        context: Any = multiprocessing.get_context("spawn" if fresh else "forkserver")
        multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
        self._logs = tempfile.TemporaryDirectory()
        self._stdout, self._stderr = (Path(self._logs.name, name) for name in ("out", "err"))
        self._stdout.touch()
        given = (list(map(str, arguments)), fresh, self._stdout, self._stderr)
        self._process = context.Process(target=_run, args=given)
        self._process.start()
        self.pid: int = self._process.pid
        self.wait_until(self._stderr.exists)  # by then it has its group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.members():
            self.signal_group(signal.SIGKILL)
        self._process.join()
        self._logs.cleanup()

    @property
    def printed(self) -> str:
        return self._stdout.read_text()

    @property
    def errors(self) -> str:
        return self._stderr.read_text()

    def members(self) -> list[int]:
        """The live processes of its group."""
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, ValueError):
                state, _, group, *_ = path.read_text().rpartition(")")[2].split()
                if int(group) == self.pid and state != "Z":
                    found.append(int(path.parent.name))
        return sorted(found)

    def ranks(self) -> list[int]:
        """In the order of their process ids."""
        found = []
        for pid in self.members():
            with suppress(OSError):
                is_tracker = b"resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
                if pid != self.pid and not is_tracker:
                    found.append(pid)
        return found

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def wait_until(self, condition: Callable[[], object]) -> bool:
        """False if the command ends first."""
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if not self._process.is_alive():
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(f"The command hangs, after printing:\n{self.printed}")
            time.sleep(0.001)
        return True

    def wait(self, seconds: float = _PATIENCE) -> int:
        """The exit status, once no process of the group is left."""
        deadline = time.monotonic() + seconds
        self._process.join(seconds)
        while self._process.is_alive() or self.members():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Processes {self.members()} still run after {seconds:g} s.")
            time.sleep(0.01)
        return int(self._process.exitcode)


def _run(arguments: list[str], fresh: bool, stdout: Path, stderr: Path) -> None:
    os.setsid()
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if not fresh:
        ranks.START_METHOD = "fork"
    sys.exit(main(arguments))
