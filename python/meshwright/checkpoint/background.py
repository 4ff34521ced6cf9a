"""Saves that training does not wait for: a copy of the state, and a thread that writes it."""

import atexit
import os
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint.saving import Save, write_checkpoint
from meshwright.checkpoint.shards import Part
from meshwright.comm import Transport
from meshwright.comm.gloo import GlooTransport
from meshwright.mesh.world import World
from meshwright.ops.flat import copy_aside
from meshwright.sharding.placement import Store
from meshwright.sharding.stores import Stores, page_out


class Saving(Future[None]):
    """A save in the background. `result()` returns once it is on disk, and raises if it failed."""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        unreported.pop(self, None)
        return failure


unreported: dict[Saving, BaseException] = {}  # the failures that nobody has asked about


class Snapshot:
    """A copy of what a rank saves, on the host or, for state that is there, in `offload_dir`.
    Later saves reuse its room."""

    def __init__(self, device: torch.device, offload_dir: str | None) -> None:
        self._stores = Stores(device, offload_dir)
        self._copies: dict[str, Tensor] = {}

    def take(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        self._copies = {name: self._copies[name] for name in parts.keys() & self._copies.keys()}
        for name, part in parts.items():
            values, copy = part.values, self._copies.get(name)
            if copy is None or (copy.shape, copy.dtype) != (values.shape, values.dtype):
                copy = self._copies[name] = self._room_for(values)
            copy_aside(copy, values)
            page_out([values, copy])
        for device in {part.values.device for part in parts.values() if part.values.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return {name: replace(part, values=self._copies[name]) for name, part in parts.items()}

    @torch.inference_mode(False)
    def _room_for(self, values: Tensor) -> Tensor:
        store: Store = "disk" if self._stores.has_on_disk(values) else "host"
        return self._stores.zeros(store, values.shape, values.dtype, travels=values.is_cuda)


class _Writer:
    """One thread for all the engines of a job, so that its ranks write in the same order.

    It has a transport of its own, whose waits take no processor from training. Python lets the
    thread finish before it exits.
    """

    def __init__(self, world: World, host: Transport) -> None:
        if world.size > 1:
            host = GlooTransport(world.members(tuple(range(world.size)), "checkpoint"))
        self._host, self._thread = host, ThreadPoolExecutor(1, "meshwright-checkpoint")
        self.last: Future[Any] | None = None

    def submit(self, save: Save) -> Saving:
        saving = Saving()
        saving.set_running_or_notify_cancel()  # one rank cannot withdraw
        self.last = self._thread.submit(self._write, save, saving)
        return saving

    def _write(self, save: Save, saving: Saving) -> None:
        try:
            write_checkpoint(save, self._host)
        except BaseException as failure:
            unreported[saving] = failure
            saving.set_exception(failure)
        else:
            saving.set_result(None)


_writers: weakref.WeakKeyDictionary[World, _Writer] = weakref.WeakKeyDictionary()


def write_in_background(save: Save, world: World, host: Transport) -> Saving:
    """Every rank calls it. Nothing may change the tensors in `save` until the future is done."""
    if world not in _writers:
        _writers[world] = _Writer(world, host)
    return _writers[world].submit(save)


def wait_for_all_saves() -> None:
    wait([writer.last for writer in _writers.values() if writer.last])


def raise_unreported() -> None:
    if unreported:
        raise unreported.pop(next(iter(unreported)))


@atexit.register
def _fail_at_exit() -> None:
    """Python ignores what an exit handler raises, and the job would seem to have succeeded."""
    if unreported:
        for failure in unreported.values():
            print(f"A save in the background failed. {failure}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
