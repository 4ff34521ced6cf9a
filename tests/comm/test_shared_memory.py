"""What is particular to shared memory: where it rests, how much it takes, crowds and threads."""

import gc
import os
import random
import re
import resource
from pathlib import Path

import pytest
import torch

from meshwright.errors import UnsupportedError
from meshwright.mesh import ProcessGroupMesh, current_world, launch

MIB = 2**20


def segments(name="[0-9a-f]"):
    """The descriptors through which this process holds our memory: by default, the groups'."""
    gc.collect()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if re.search(f"memfd:meshwright-{name}", os.readlink(link))]


@pytest.mark.ranks(2, backends=("shm",))
def test_it_takes_nothing_from_dev_shm_and_gives_back_what_large_messages_took():
    transport = ProcessGroupMesh(2).transport(0)
    (segment,) = segments()
    # So the 64 MB /dev/shm of a default container is no limit.
    assert segment.stat().st_dev != Path("/dev/shm").stat().st_dev
    assert (segment.stat().st_nlink, segment.stat().st_mode & 0o777) == (0, 0o600)

    pattern = torch.arange(10 * MIB + 1)  # 80 MiB
    tensor = pattern.clone()
    transport.all_reduce(tensor)
    assert torch.equal(tensor, 2 * pattern)
    assert segment.stat().st_blocks * 512 <= 20 * MIB
    transport.barrier()

    for _ in range(2):
        if transport.rank == 0:
            for offset in range(3):
                transport.send(pattern + offset, 1)
        transport.barrier()
        if transport.rank == 1:
            for offset in range(3):
                transport.receive(tensor, 0)
                assert torch.equal(tensor, pattern + offset)
        transport.barrier()
    assert segment.stat().st_blocks * 512 <= 150 * MIB


@pytest.mark.ranks(2, backends=("shm",))
def test_memory_goes_with_its_world():
    for _ in range(20):
        launch(backend="shm")
        for _ in range(5):
            ProcessGroupMesh(2).transport(0).barrier()
    assert len(segments()) == 1
    launch(backend="shm")
    assert not segments()
    assert len(segments("notice")) == 2  # one for each rank
    assert "memfd:meshwright" not in Path("/proc/self/maps").read_text()


@pytest.mark.ranks(8, backends=("shm",))
def test_eight_ranks_take_turns_on_two_cores():
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(everywhere)[:2])
    try:
        world = launch(backend="shm", timeout=120)
        assert world.cores < 1
        mesh = ProcessGroupMesh(2, 4)
        choices = random.Random(0)
        for step in range(300):
            axis = choices.choice([0, 1, (0, 1)])
            transport, ranks = mesh.transport(axis), mesh.ranks_along_axis(axis)
            tensor = torch.full((choices.choice([1, 5000, 300_001]),), float(step + mesh.rank))
            transport.send(tensor, (transport.rank + 1) % transport.size)
            transport.all_reduce(tensor)
            assert tensor.eq(step * len(ranks) + sum(ranks)).all()
            transport.receive(tensor, (transport.rank - 1) % transport.size)
            assert tensor.eq(step + ranks[transport.rank - 1]).all()
    finally:
        os.sched_setaffinity(0, everywhere)


@pytest.mark.ranks(3, backends=("shm",))
def test_ranks_may_have_different_numbers_of_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3 - current_world().rank)
    try:
        transport = ProcessGroupMesh(3).transport(0)
        pattern = torch.arange(3 * 500_001, dtype=torch.float32)
        tensor = pattern.clone()
        own = tensor.view(3, -1)[transport.rank]
        transport.reduce_scatter(own, tensor)
        transport.all_gather(tensor, own)
        transport.all_reduce(tensor)
        assert torch.equal(tensor, 9 * pattern)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.ranks(2, backends=("shm",))
def test_all_ranks_fall_back_to_gloo_if_the_memory_cannot_be_had():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if current_world().rank == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, limits[1]))
    try:
        with pytest.raises(UnsupportedError, match="rank 0 failed in sizing shared memory"):
            ProcessGroupMesh(2).transport(0)
        launch(backend="auto")
        with pytest.warns(UserWarning, match="so they use gloo"):
            transport = ProcessGroupMesh(2).host_transport(0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    ones = torch.ones(3)
    transport.all_reduce(ones)
    assert (transport.name, ones.tolist()) == ("gloo", [2, 2, 2])
