"""Where shards rest changes memory, and nothing else."""

import copy
import errno
import math
import os
import random
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.mesh import current_world
from meshwright.ops import native
from meshwright.sharding import stores
from meshwright.sharding.placement import Footprint, Home, bytes_on_device, place
from meshwright.sharding.placer import Placer
from tests.models import CLASSIFIER, stock_case
from tests.optim.references import Lamb
from tests.parity import assert_same, check, start

ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-2)  # a large eps keeps rounding small


def test_placement_fits_its_budget_and_wastes_less_than_any_chunk_that_is_left_out():
    generator = random.Random(0)
    for _ in range(300):
        sizes = [generator.randint(1, 50) for _ in range(8)]
        footprints = [Footprint(2 * size, generator.choice([0, 16]) * size) for size in sizes]
        budget = generator.randint(-10, 3000)
        homes = place(footprints, budget, "disk")
        left = max(budget, 0) - bytes_on_device(footprints, homes)
        assert left >= 0
        for each, home in zip(footprints, homes, strict=True):
            if home.state == "disk":
                assert left < (each.state if home.weights_on_device else each.weights)
            else:
                assert home.weights_on_device


def test_weights_come_before_state():
    footprints = [Footprint(1, 8)] * 3
    assert place(footprints, math.inf, "host") == [Home()] * 3
    assert place(footprints, 11, "host") == [Home(), Home("host"), Home("host")]
    assert place(footprints, 2, "host") == [Home("host"), Home("host"), Home("host", False)]


@pytest.mark.ranks(1, 2, 3, backends=("native", "gloo"))
@pytest.mark.parametrize("placement", ["device", "cpu", "auto"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_each_placement_equals_one_process(placement, on_disk, tmp_path):
    options = {"placement": placement, "offload_dir": tmp_path / "state" if on_disk else None}
    with mock.patch.object(stores, "SMALLEST_MAPPED", 1):
        check(stock_case("gpt2"), ADAM, zero=3, clip_grad_norm=0.1, steps=3, **options)
    assert not list(tmp_path.glob("state/*"))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("placement", ["cpu", "auto"])
@pytest.mark.parametrize(
    ("optimizer", "plain"),
    [
        (partial(mw.HybridLamb, lr=0.01, eps=1e-2), partial(Lamb, lr=0.01, eps=1e-2)),
        (partial(torch.optim.Adagrad, eps=1e-2), None),
    ],
    ids=["lamb", "adagrad"],
)
def test_other_optimizers_and_replicas_off_the_device(placement, optimizer, plain):
    options = {"zero": 3, "zero_group_size": 2, "placement": placement}
    check(CLASSIFIER, optimizer, plain, clip_grad_norm=0.01, steps=4, **options)


def stack():
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))


def squares(outputs, batch):
    return outputs.square().mean()


@pytest.mark.ranks(1)
def test_auto_fills_what_a_step_leaves_of_its_budget_and_gives_way_to_larger_batches(tmp_path):
    model, layer = stack(), 256 * 256 * 4
    reference = start(copy.deepcopy(model), ADAM, criterion=squares)
    if reference.device.type == "cuda":
        pytest.skip("the allocator's peak includes the other engine and the libraries' own memory")
    options = {"placement": "auto", "device_memory": 26 * layer / 2**30, "offload_dir": tmp_path}
    engine = start(model, ADAM, criterion=squares, zero=3, **options)
    chunks, found = engine._parts.parameters.chunks, []
    for rows in (8, 8, 256, 256):
        batches = [{"input": torch.randn(rows, 256)}]
        engine.train_step(batches), reference.train_step(batches)
        found.append(sum(chunk.home.state == "device" for chunk in chunks))
        for chunk in chunks:
            moment = engine.optimizer.state[chunk.slots[0].parameter]["exp_avg"]
            assert (moment.untyped_storage().filename is None) == (chunk.home.state == "device")
    # Of 26, weights take 8, two gathered layers 4, activations 9 / 32 or 9, and a layer's state 3.
    assert found == [4, 4, 1, 1]
    assert_same(engine.full_state_dict(), reference.full_state_dict())


@pytest.mark.ranks(2)
def test_replicas_may_place_a_chunk_differently():
    options = {"zero": 3, "zero_group_size": 1, "placement": "auto"}
    homes = Home("host", False), Home()

    def moves(placer):
        return {each: homes[(current_world().rank + each.number) % 2] for each in placer._chunks}

    with mock.patch.object(Placer, "moves", moves):
        check(CLASSIFIER, ADAM, clip_grad_norm=0.01, steps=3, **options)


@pytest.mark.ranks(1)
def test_the_next_forward_starts_while_later_layers_are_still_updated():
    model, batches = stack(), [{"input": torch.randn(4, 256)}]
    reference = start(copy.deepcopy(model), ADAM, criterion=squares)
    reference.train_step(batches)
    engine = start(model, ADAM, criterion=squares, zero=3, placement="cpu")
    run, updates, under_way = native.run, [], threading.Event()

    def held_back(kernel, *arguments):
        if kernel == "adam":
            updates.append(len(updates) < 4 or under_way.wait(60))
        run(kernel, *arguments)

    with mock.patch.object(native, "run", held_back):
        engine.train_step(batches)
        engine.optimizer.param_groups[0]["lr"] = 5  # as a scheduler would, and too late to count
        engine.model[1].register_forward_hook(lambda *_: under_way.set())
        loss = engine.eval_step(batches).loss
    assert updates == [True] * 8
    assert loss == pytest.approx(reference.eval_step(batches).loss, rel=1e-5)


@pytest.mark.ranks(1)
def test_what_cannot_go_on_disk_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mw.UnsupportedError, match=r"offload_dir .* cannot be written"):
        start(stack(), zero=3, offload_dir=tmp_path / "file")
    with pytest.raises(mw.UnsupportedError, match="RMSprop makes its own state"):
        start(stack(), torch.optim.RMSprop, zero=3, offload_dir=tmp_path)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch.object(os, "posix_fallocate", side_effect=full),
        pytest.raises(OSError, match="offload_dir: No space left"),
    ):
        start(stack(), zero=3, offload_dir=tmp_path, precision="bf16")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"placement": "cpu"}, "Use zero=3"),
        ({"offload_dir": "state", "zero": 2}, "Use zero=3"),
        ({"zero": 3, "device_memory": 4}, "Use 'auto'"),
        ({"zero": 3, "placement": "cuda"}, "'device', 'cpu', 'auto'"),
        ({"schedule": "zero-bubble"}, "Set pp"),
        ({"pp": 2, "pp_chunks": 3}, "interleaved"),
        ({"tp": 0}, "positive integer"),
    ],
    ids=str,
)
def test_conflicts(options, advice):
    with pytest.raises(mw.UnsupportedError, match=advice):
        mw.Strategy(**options)
