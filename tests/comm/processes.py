"""Ranks as interpreters that nobody supervises, for tests of how they end."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from functools import partial

from meshwright.testing import reserve_port
from meshwright.testing.shipping import pack

PROGRAM = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


def run_ranks(function, count, **kwargs):
    """Calls `function(rank, world_size, port, **kwargs)` in each. Returns their exit codes."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM]
    with reserve_port() as port, contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(count):
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, start_new_session=True
            )
            cleanup.callback(_stop, process)
            with process.stdin:
                process.stdin.write(pack(partial(function, rank, count, port, **kwargs)))
            ranks.append(process)
        return [process.wait(timeout=100) for process in ranks]


def fork_ranks(function, count, **kwargs):
    """As `run_ranks`, for CPU ranks. It spares them the imports, but also an interpreter's exit."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["meshwright.engine", "torch._dynamo", "transformers.modeling_utils"]
    )
    with reserve_port() as port, contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(count):
            call = pack(partial(function, rank, count, port, **kwargs))
            ranks.append(process := context.Process(target=_unpack_and_call, args=(call,)))
            process.start()
            cleanup.callback(process.kill)
        for process in ranks:
            process.join(100)
        return [process.exitcode for process in ranks]


def _unpack_and_call(call):
    pickle.loads(call)()


def _stop(process):
    """Ends the rank and any children that it left."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
