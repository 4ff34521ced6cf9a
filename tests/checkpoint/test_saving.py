"""Whatever happens to a save, the last checkpoint stays, and every rank is told."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import meshwright as mw
from meshwright.checkpoint import CheckpointError, find_all, latest, read_extra, saving
from meshwright.checkpoint.folders import MARKER
from meshwright.testing import spawn
from tests.checkpoint import killed
from tests.checkpoint.runs import (
    assert_equal,
    begin,
    everything,
    names_in,
    no_room,
    on_first_rank,
    train,
)
from tests.models import CLASSIFIER
from tests.parity import start


@pytest.mark.ranks(2, backends=("native", "gloo"))
@pytest.mark.parametrize("wait", [True, False])
def test_a_full_disk_on_one_rank_raises_on_all_and_keeps_the_last_checkpoint(wait, tmp_path):
    engine = begin()
    engine.save_checkpoint(tmp_path / "last", keep=1)
    saved, files = everything(engine), sorted(tmp_path.rglob("*"))
    train(engine, CLASSIFIER, range(1))
    for name, rank in [("last", 1), ("last", 0), ("new", 1)]:
        message = f"Could not save a checkpoint in .*{name} .on rank {rank}"
        with no_room(engine.dp_rank == rank), pytest.raises(OSError, match=message) as raised:
            engine.save_checkpoint(tmp_path / name, wait, keep=1).result()
        assert raised.value.errno == errno.EFBIG
    on_first_rank(lambda: None)
    assert sorted(tmp_path.rglob("*")) == files
    engine.load_checkpoint(tmp_path / "last")
    assert_equal(everything(engine), saved)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["save_checkpoint", "load_checkpoint"])
def test_a_failure_that_some_rank_has_not_asked_about_is_raised_by_the_next_call(call, tmp_path):
    engine = begin()
    engine.save_checkpoint(tmp_path / "good")
    with no_room():
        future = engine.save_checkpoint(tmp_path / "bad", wait=False)
        while not future.done():
            time.sleep(0.01)
    assert engine.dp_rank == 1 or isinstance(future.exception(), OSError)
    with pytest.raises(OSError, match=r"Could not save a checkpoint in .*bad"):
        getattr(engine, call)(tmp_path / "good")
    getattr(engine, call)(tmp_path / "good")


def test_exit_waits_for_saves_and_fails_if_one_did(tmp_path):
    program = """
import sys, time, torch, meshwright as mw
mw.launch()
one, other = (mw.initialize(torch.nn.Linear(2, 2), None) for _ in range(2))
one.save_checkpoint(sys.argv[1] + "/a", wait=False).add_done_callback(lambda _: time.sleep(0.3))
one.save_checkpoint(sys.argv[1] + "/good", wait=False, extra=7)
other.save_checkpoint(sys.argv[1] + "/file/bad", wait=False)
"""
    (tmp_path / "file").touch()
    ended = subprocess.run(
        [sys.executable, "-c", program, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert ended.returncode == 1
    assert "A save in the background failed" in ended.stderr and "file/bad" in ended.stderr
    assert read_extra(tmp_path / "good") == 7


@pytest.mark.ranks(2)
def test_training_goes_on_while_a_save_writes_the_state_of_its_moment(tmp_path):
    engine, allowed, write = begin(), threading.Event(), saving.write_shards
    train(engine, CLASSIFIER, range(1))
    saved, extra = everything(engine), {"step": 1}

    def write_later(*arguments):
        assert allowed.wait(60)
        return write(*arguments)

    with mock.patch.object(saving, "write_shards", write_later):
        future = engine.save_checkpoint(tmp_path / "one", wait=False, extra=extra)
        extra["step"] = 2
        train(engine, CLASSIFIER, range(1, 3))
        assert not future.done() and not future.cancel() and latest(tmp_path) is None
        on_first_rank(lambda: None)
        allowed.set()
        assert engine.load_checkpoint(tmp_path / "one") == {"step": 1}
    assert_equal(everything(engine), saved)


def exit_code_of(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([killed.__name__])
    job = context.Process(target=function, args=arguments)
    job.start()
    job.join()
    return job.exitcode


@pytest.mark.parametrize("name", ["same", "step-{}"])
def test_a_kill_at_every_change_to_the_disk_leaves_a_checkpoint(name, tmp_path):
    assert exit_code_of(killed.resume_and_save, tmp_path, name, None) == 0
    steps = 1
    for count in itertools.count(1):
        code = exit_code_of(killed.resume_and_save, tmp_path, name, count)
        assert read_extra(latest(tmp_path)) in (steps, steps + 1)
        steps = read_extra(latest(tmp_path))
        if code != -signal.SIGKILL:
            break
    assert code == 0 and count > 10 and steps > 2
    # An empty folder cannot be told from one of the user's, and so it stays.
    assert [each.name for each in tmp_path.iterdir() if names_in(each)] == [name.format(steps)]
    assert len(names_in(latest(tmp_path))) == 2
    assert exit_code_of(killed.compare_with_an_undisturbed_run, latest(tmp_path)) == 0


@pytest.mark.dist_2gpu
def test_a_rank_that_dies_while_writing_stops_the_save(tmp_path):
    with pytest.raises(Exception, match="ank 1"):
        spawn(killed.lose_a_rank, 2, folder=tmp_path)
    assert read_extra(tmp_path) == 0
    assert exit_code_of(killed.compare_with_an_undisturbed_run, tmp_path) == 0


@pytest.mark.ranks(2)
def test_nothing_else_is_overwritten(tmp_path):
    engine = begin()
    on_first_rank(lambda: (tmp_path / "notes.txt").write_text("mine"))
    for place, wait in itertools.product([tmp_path, tmp_path / "notes.txt"], [True, False]):
        with pytest.raises(CheckpointError, match=r"something else is there \(notes.txt"):
            engine.save_checkpoint(place, wait)
    assert names_in(tmp_path) == ["notes.txt"]

    engine.save_checkpoint(tmp_path / "a" / "b")
    on_first_rank(lambda: (tmp_path / "notes.txt").rename(tmp_path / "a" / "b" / "notes.txt"))
    engine.save_checkpoint(tmp_path / "a" / "b")
    assert (tmp_path / "a" / "b" / "notes.txt").read_text() == "mine"


@pytest.mark.ranks(1)
def test_keep_deletes_only_what_this_run_saved_with_keep(tmp_path):
    engine, resumed, stranger = begin(), begin(), begin()
    stranger.save_checkpoint(tmp_path / "stranger", keep=1)
    engine.save_checkpoint(tmp_path / "milestone")
    engine.save_checkpoint(tmp_path / "step-9", keep=2)
    shutil.copytree(tmp_path / "step-9", tmp_path / "copy")
    (tmp_path / "step-9" / "notes.txt").touch()
    (tmp_path / "empty").mkdir()
    resumed.load_checkpoint(tmp_path / "step-9")
    for step in (10, 11, 12):
        with mock.patch.object(time, "time_ns", return_value=100 - step):  # a clock that is wrong
            resumed.save_checkpoint(tmp_path / f"step-{step}", keep=2)
    left = [folder.name for folder in find_all(tmp_path)]
    assert left == ["step-12", "step-11", "copy", "milestone", "stranger"]
    assert names_in(tmp_path) == sorted([*left, "empty", "step-9"])
    assert names_in(tmp_path / "step-9") == ["notes.txt"]
    with pytest.raises(ValueError, match="1 or more, not 0"):
        engine.save_checkpoint(tmp_path / "step-13", keep=0)


@pytest.mark.ranks(1)
def test_another_jobs_save_is_left_alone(tmp_path):
    (shards := tmp_path / "theirs" / f"shards-{16 * '0'}").mkdir(parents=True)
    program = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), 2); print(); input()"
    command = [sys.executable, "-uc", program, shards.parent / MARKER]
    engine = begin()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        engine.save_checkpoint(tmp_path / "ours")
        with pytest.raises(OSError, match="Another job is saving"):
            engine.save_checkpoint(shards.parent)
        assert shards.is_dir()
        job.communicate(b"\n")
    engine.save_checkpoint(tmp_path / "ours")
    assert names_in(tmp_path) == ["ours"]


@pytest.mark.ranks(2)
def test_what_a_checkpoint_would_lose_is_refused(tmp_path):
    engine = begin()
    if engine.dp_rank == 1:
        engine.backward(engine(**CLASSIFIER.microbatches(0, 0)[0]))
    with pytest.raises(mw.UnsupportedError, match="gradients that no step has used"):
        engine.save_checkpoint(tmp_path)
    engine.optimizer.zero_grad()
    with pytest.raises(TypeError, match=r"extra\['loader'\]\[0\] is a function"):
        engine.save_checkpoint(tmp_path, extra={"loader": [begin]})
    with pytest.raises(mw.UnsupportedError, match="different values as folder"):
        engine.save_checkpoint(tmp_path / str(engine.dp_rank))
    assert names_in(tmp_path) == []
    with mock.patch("warnings.warn") as warn:
        engine.save_checkpoint(tmp_path, extra=engine.dp_rank)
    assert read_extra(tmp_path) == 0
    assert engine.dp_rank == 1 or "only the first rank's" in warn.call_args.args[0]


@pytest.mark.ranks(1)
def test_extra_keeps_its_types(tmp_path):
    extra = {
        "$": (1, [2.5, None, True], float("inf"), 2**70, "é\n"),
        3: {"counts": Counter({(1, 2): 3}), "seen": {4}, "bytes": b"\x00\xff"},
        "numpy": (np.float32(0.1), np.arange(6).reshape(2, 3).T, np.empty((0, 2))),
        "torch": (torch.arange(6.0).bfloat16()[::2], torch.tensor(True), torch.empty(0, 2)),
    }
    engine = begin()
    engine.save_checkpoint(tmp_path, extra=extra)
    assert repr(engine.load_checkpoint(tmp_path)) == repr(read_extra(tmp_path)) == repr(extra)


@pytest.mark.ranks(1)
def test_looking_at_checkpoints_needs_no_torch(tmp_path):
    begin().save_checkpoint(tmp_path / "one", extra={"step": 3})
    program = """
import sys
from meshwright.checkpoint import latest, read_extra
print(read_extra(latest(sys.argv[1])), latest(sys.argv[1] + "/none"), "torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment)
    assert output == b"{'step': 3} None False\n"


@pytest.mark.ranks(1)
@pytest.mark.parametrize("direct", [True, False])
def test_files_of_many_writes_load_with_or_without_direct_writes(direct, tmp_path):
    saved, loaded = (start(torch.nn.Linear(3001, 3001), None) for _ in range(2))
    refusing = mock.patch("fcntl.fcntl", side_effect=OSError(errno.EINVAL, "no direct writes"))
    with nullcontext() if direct else refusing:
        saved.save_checkpoint(tmp_path / "large")
    loaded.load_checkpoint(tmp_path / "large")
    assert_equal(everything(loaded), everything(saved))
