"""A job that resumes, takes a step and saves, and is killed on the way."""

import itertools
import os
import signal

import torch._dynamo  # noqa: F401  (optimizers import it, which a fork server then does only once)

import meshwright as mw
from meshwright.checkpoint import latest, read_extra
from tests.checkpoint.runs import assert_equal, begin, everything, train
from tests.models import CLASSIFIER

_CHANGES = ("fsync", "replace", "unlink", "mkdir", "rmdir")


def die_at(count):
    """Sends this process SIGKILL in place of its `count`-th change to the file system."""
    changes = itertools.count(1)

    def guarded(call):
        def change(*args, **kwargs):
            if next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        return change

    for name in _CHANGES:
        setattr(os, name, guarded(getattr(os, name)))


def resume_and_save(root, name, count):
    mw.launch()
    found = latest(root)
    engine = begin(seed=1 if found else 0)
    step = engine.load_checkpoint(found) if found else 0
    train(engine, CLASSIFIER, [step])
    die_at(count)
    engine.save_checkpoint(root / name.format(step + 1), wait=False, extra=step + 1, keep=1)


def compare_with_an_undisturbed_run(folder):
    mw.launch()
    engine = begin()
    train(engine, CLASSIFIER, range(read_extra(folder)))
    undisturbed = everything(engine)
    engine.load_checkpoint(folder)
    assert_equal(everything(engine), undisturbed)


def lose_a_rank(rank, world_size, port, folder):
    mw.launch(rank=rank, world_size=world_size, host="localhost", port=port)
    engine = begin()
    engine.save_checkpoint(folder, extra=0)
    train(engine, CLASSIFIER, [0])
    if rank == 1:
        die_at(1)
    engine.save_checkpoint(folder, wait=False, extra=1).result()
