"""A fault on one rank stops an engine's other ranks in good time, in whichever group they wait."""

import atexit
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch

from meshwright.comm import watch
from meshwright.comm.notices import Notice
from meshwright.errors import CommunicationError
from meshwright.mesh import ProcessGroupMesh, launch
from meshwright.testing import parity
from tests.comm.processes import fork_ranks, run_ranks
from tests.models import stock_model, text_batch

SECONDS = 10
CASES = [
    pytest.param({"zero": 3}, "shm", id="zero3-shm"),
    pytest.param({"zero": 3}, "gloo", id="zero3-gloo"),
    pytest.param({"tp": 2}, "shm", id="tp-shm"),
    pytest.param({"tp": 2}, "gloo", id="tp-gloo"),
    pytest.param({"pp": 2}, "shm", id="pp-shm"),
    pytest.param({"pp": 2}, "gloo", id="pp-gloo"),
]


def engine_after_a_step(layout):
    engine = parity.start(stock_model("llama"), **layout)
    batches = [text_batch(torch.Generator().manual_seed(engine.dp_rank))] * 2
    engine.train_step(batches)
    return engine, batches


def note_the_time(folder):
    (folder / "time").write_text(str(time.monotonic()))


def note_the_error(folder, rank, call):
    with pytest.raises(CommunicationError) as raised:
        call()
    waited = time.monotonic() - float((folder / "time").read_text())
    (folder / f"{rank}.error").write_text(f"{waited} {raised.value}")


def assert_all_stopped(folder, ranks, words):
    for rank in ranks:
        waited, message = (folder / f"{rank}.error").read_text().split(maxsplit=1)
        assert float(waited) < SECONDS
        assert " among ranks " in message
        assert message.endswith(f": {words}")


def await_errors(folder, count):
    """The ranks stay alive meanwhile, so that none learns anything from another's exit."""
    deadline = time.monotonic() + 3 * SECONDS
    while len(list(folder.glob("*.error"))) < count and time.monotonic() < deadline:
        time.sleep(0.05)


def lose_rank_three(rank, world_size, port, layout, backend, folder):
    launch(rank=rank, world_size=world_size, host="localhost", port=port, backend=backend, seed=0)
    engine, batches = engine_after_a_step(layout)

    def die(*arguments):
        note_the_time(folder)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 3:
        engine.model.model.layers[-1].register_forward_hook(die)
    note_the_error(folder, rank, lambda: engine.train_step(batches))
    await_errors(folder, 3)


@pytest.mark.dist_4gpu
@pytest.mark.parametrize(("layout", "backend"), CASES)
def test_every_rank_names_the_one_that_was_killed(layout, backend, tmp_path):
    codes = fork_ranks(lose_rank_three, 4, layout=layout, backend=backend, folder=tmp_path)
    assert codes == [0, 0, 0, -signal.SIGKILL]
    assert_all_stopped(tmp_path, range(3), "rank 3 died or left")


def raise_and_linger(rank, world_size, port, folder):
    address = {"rank": rank, "world_size": world_size, "host": "localhost", "port": port}
    launch(**address, backend="gloo")
    mesh = ProcessGroupMesh(3)
    transport = mesh.transport(0)
    if rank == 1:
        threading.Thread(target=await_errors, args=(folder, 2)).start()
        note_the_time(folder)
        raise ValueError("bad batch")
    atexit.register(await_errors, folder, 2)
    receive = partial(transport.receive, torch.ones(1), 0)
    note_the_error(folder, rank, transport.barrier if rank == 0 else receive)


@pytest.mark.dist_4gpu
def test_a_rank_that_raised_is_named_before_it_exits(tmp_path):
    assert run_ranks(raise_and_linger, 3, folder=tmp_path) == [0, 1, 0]
    assert_all_stopped(tmp_path, (0, 2), "rank 1 raised ValueError: bad batch")


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("layout", "backend"), [CASES[0], CASES[3], CASES[4]])
def test_a_save_against_a_step_is_named(layout, backend, tmp_path):
    world = launch(backend=backend, seed=0, timeout=120)
    engine, batches = engine_after_a_step(layout)
    start = time.monotonic()
    story = r"rank \d called .*, but rank \d called|Engine\.save_checkpoint; .*Engine\.train_step"
    with pytest.raises(CommunicationError, match=story):
        engine.save_checkpoint(tmp_path) if world.rank == 0 else engine.train_step(batches)
    assert time.monotonic() - start < SECONDS


@pytest.mark.ranks(2, backends=("shm", "gloo"))
def test_a_barrier_against_a_receive_in_another_transport_is_named():
    mesh = ProcessGroupMesh(2)
    transport, host = mesh.transport(0), mesh.host_transport(0)
    story = r"deadlock: rank 0 waits for rank 1 in barrier.*; rank 1 waits for rank 0 in .*message"
    with pytest.raises(CommunicationError, match=story):
        host.barrier() if mesh.rank == 0 else transport.receive(torch.ones(1), 0)


@pytest.mark.ranks(2, backends=("shm", "gloo"))
def test_ranks_that_wait_for_each_other_go_on_if_a_thread_is_still_busy():
    mesh = ProcessGroupMesh(2)
    transport, host = mesh.transport(0), mesh.host_transport(0)
    message = torch.full((1,), float(mesh.rank))
    if mesh.rank == 0:
        threading.Timer(watch._DEADLOCK + watch._GRACE + 1, transport.send, (message, 1)).start()
    else:
        transport.receive(message, 0)
    host.barrier()
    assert message.item() == 0


def blocked(awaited, start=0.0, end=60.0):
    return Notice(awaited=awaited, doing="somewhere", blocked_from=start, blocked_until=end)


@pytest.mark.parametrize(
    ("others", "is_deadlock"),
    [
        ({1: blocked([2]), 2: blocked([0])}, True),
        ({1: blocked([2]), 2: blocked([1])}, True),
        ({1: blocked([2]), 2: Notice()}, False),  # it is busy
        ({1: blocked([0, 2])}, False),  # rank 2 is on another host
        ({1: blocked([0], start=59.0)}, False),  # its message may be on its way
        ({1: blocked([0], end=1.0)}, False),  # it has not looked since
    ],
)
def test_only_ranks_that_nobody_can_free_are_deadlocked(others, is_deadlock):
    assert bool(watch.find_deadlock(0, {0: blocked([1])} | others)) == is_deadlock
