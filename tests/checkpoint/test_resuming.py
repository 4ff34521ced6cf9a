"""A run goes on from a checkpoint: bit for bit on the same layout, within rounding on any other."""

import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.mesh import current_world
from meshwright.sharding import stores
from meshwright.testing import spawn
from tests.checkpoint.runs import (
    DROPOUT,
    GPT2,
    Counting,
    adam,
    assert_equal,
    begin,
    everything,
    on_first_rank,
    train,
)
from tests.models import CLASSIFIER, classifier_batch
from tests.parity import EXACT, Case, assert_same


def layered(middle):
    def batch(generator):
        drawn = classifier_batch(generator)
        return {"input": drawn["x"], "labels": drawn["labels"]}

    def model():
        return nn.Sequential(nn.Linear(7, 7), middle(), nn.Dropout(0.2), nn.Linear(7, 5))

    return Case(model, batch, criterion=lambda out, batch: F.cross_entropy(out, batch["labels"]))


HALF = {"precision": "bf16", "master_weights": False}
SAME_LAYOUT = {
    "fp32": (DROPOUT, adam, {}),
    "ddp": (DROPOUT, torch.optim.AdamW, {"zero": 0}),
    "bf16": (DROPOUT, adam, {"precision": "bf16", "zero": 2}),
    "fp16": (DROPOUT, adam, {"precision": "fp16", "initial_scale": 2.0**19}),
    "no masters": (DROPOUT, adam, HALF),
    "zero 3": (DROPOUT, adam, {"precision": "bf16", "zero": 3}),
    "on the host": (DROPOUT, adam, {"precision": "bf16", "zero": 3, "placement": "cpu"}),
    "tp": (DROPOUT, adam, {"tp": 2}),
    "pp": (DROPOUT, adam, {"pp": 2}),
    "batch norm": (layered(partial(nn.BatchNorm1d, 7)), adam, {"precision": "bf16"}),
    "extra state": (layered(Counting), adam, {}),
    "unused and frozen": (CLASSIFIER, adam, {"zero": 2}),
    "sgd": (CLASSIFIER, partial(mw.HybridSGD, lr=0.1, momentum=0.9), {}),
    "lamb": (CLASSIFIER, mw.HybridLamb, {}),
    "nadam without masters": (CLASSIFIER, torch.optim.NAdam, HALF),
    "adagrad": (CLASSIFIER, torch.optim.Adagrad, {}),
    "adafactor": (CLASSIFIER, torch.optim.Adafactor, {"zero": 0}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_a_resumed_run_is_bit_identical(name, tmp_path):
    check_resuming(name, tmp_path)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["batch norm", "nadam without masters"])
def test_so_is_one_process_whose_dropout_draws_from_torchs_own_generator(name, tmp_path):
    check_resuming(name, tmp_path)


def check_resuming(name, folder):
    case, optimizer, settings = SAME_LAYOUT[name]
    engine = begin(case, optimizer, **settings)
    train(engine, case, range(2))
    saving = engine.save_checkpoint(folder, wait=False, extra={"step": 2})
    expected = (
        train(engine, case, range(2, 5)),
        engine.loss_scale,
        random.random(),
        np.random.rand(),
    )
    final = engine.full_state_dict()
    saving.result()

    for resumed in (begin(case, optimizer, seed=1, **settings), engine):
        assert resumed.load_checkpoint(folder) == {"step": 2}
        losses = train(resumed, case, range(2, 5))
        assert (losses, resumed.loss_scale, random.random(), np.random.rand()) == expected
        assert_equal(resumed.full_state_dict(), final)
    assert name != "fp16" or engine.loss_scale < 2.0**19, "the case should make the scale move"


ON_HOST, AUTO = {"zero": 3, "placement": "cpu"}, {"zero": 3, "placement": "auto"}
ON_DISK = ON_HOST | {"offload_dir": True}
LAYOUTS = {
    1: [{}, ON_DISK, {}],
    2: [{"tp": 2}, {"zero": 0}, {"zero": 3}, {"pp": 2}, ON_DISK, {"zero": 1}, AUTO, {"zero": 2}],
    4: [
        {"tp": 2, "pp": 2},
        {"zero": 1, "zero_group_size": 2},
        {"tp": 2, **ON_HOST},
        {"pp": 2, "zero": 0},
        {"tp": 2, "zero": 2},
    ],
}


def hand_over(layouts, folder, source=None):
    """Each layout resumes from the one before it, and must go on as that one did."""
    for number, layout in enumerate(layouts):
        on_disk = {"offload_dir": str(folder)} if "offload_dir" in layout else {}
        with mock.patch.object(stores, "SMALLEST_MAPPED", 1):
            engine = begin(GPT2, seed=number, **layout | on_disk)
            step = 0 if source is None else engine.load_checkpoint(source)["step"]
        if source is not None:
            expected = torch.load(source.with_suffix(".pt"))
            assert_equal(everything(engine), expected["saved"])
            assert engine.model.lm_head.weight is engine.model.transformer.wte.weight
        train(engine, GPT2, [step])
        if source is not None:
            assert_same(engine.full_state_dict(), expected["next"], EXACT)
        source = folder / f"step-{step + 1}"
        with mock.patch.object(stores, "SMALLEST_MAPPED", 1):
            saving = engine.save_checkpoint(source, wait=False, extra={"step": step + 1})
        copies = engine._checkpoints._snapshot._copies.values()
        assert any(each.untyped_storage().filename for each in copies) == bool(on_disk)
        record = {"saved": everything(engine)}
        train(engine, GPT2, [step + 1])
        saving.result()
        record["next"] = engine.full_state_dict()
        on_first_rank(partial(torch.save, record, source.with_suffix(".pt")))
    return source


def _save_from_a_job(rank, world_size, port, folder):
    mw.launch(rank=rank, world_size=world_size, host="localhost", port=port)
    return hand_over([{"zero": 2}], folder)


@pytest.fixture(scope="module")
def from_three_ranks(tmp_path_factory):
    return spawn(_save_from_a_job, 3, folder=tmp_path_factory.mktemp("three"))[0]


@pytest.mark.ranks(1, 2, 4)
def test_each_layout_resumes_from_another(from_three_ranks, tmp_path):
    hand_over(LAYOUTS[current_world().size], tmp_path, from_three_ranks)


@pytest.mark.ranks(2)
def test_other_precisions_and_frozen_engines_take_the_masters(tmp_path):
    engine = begin(GPT2, precision="bf16")
    train(engine, GPT2, range(2))
    engine.save_checkpoint(tmp_path)
    saved = everything(engine)
    for settings in ({"tp": 2}, {"precision": "fp16"}):
        other = begin(GPT2, partial(torch.optim.AdamW, lr=1.0), seed=1, **settings)
        other.load_checkpoint(tmp_path)
        assert_equal(everything(other), saved)

    frozen = begin(GPT2, None, seed=1, pp=2)
    frozen.load_checkpoint(tmp_path)
    assert_equal(frozen.full_state_dict(), engine.full_state_dict())

    rounded = begin(GPT2, seed=1, **HALF)
    rounded.load_checkpoint(tmp_path)
    tensors = {name: each for name, each in saved.items() if isinstance(each, torch.Tensor)}
    found = everything(rounded)
    assert all(torch.equal(found[name].bfloat16(), tensors[name].bfloat16()) for name in tensors)


@pytest.mark.ranks(2)
def test_loading_drops_gradients_and_state_that_came_later(tmp_path):
    engine = begin()
    engine.save_checkpoint(tmp_path)
    expected = train(engine, CLASSIFIER, range(2))
    engine.forward_backward(CLASSIFIER.microbatches(0, 0))
    engine.load_checkpoint(tmp_path)
    assert not engine.optimizer.state
    assert train(engine, CLASSIFIER, range(2)) == expected


@pytest.mark.ranks(2)
def test_extra_state_comes_from_the_stage_that_has_it(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(7, 7) for _ in range(3)), Counting())

    case = Case(build, lambda _: {"input": torch.ones(2, 7)}, criterion=lambda out, _: out.mean())
    engine = begin(case, pp=2)
    if engine.stages.is_last_stage():
        engine.model[3].calls = 5
    engine.save_checkpoint(tmp_path / "all")
    engine.save_model(tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt")["3._extra_state"] == {"calls": 5}
    other = begin(case)
    other.load_checkpoint(tmp_path / "all")
    assert other.model[3].calls == 5


@pytest.mark.ranks(2)
def test_large_empty_and_transposed_tensors_come_back(tmp_path):
    def build():
        model = nn.Linear(3001, 3001)  # a rank's half is more than is written at a time
        model.nothing = nn.Parameter(torch.empty(0, 3))
        model.register_buffer("none", torch.empty(2, 0))
        model.register_buffer("turned", torch.randn(3, 4).T)
        return model

    engine, other = (begin(Case(build, None), seed=seed, zero=2 * seed) for seed in (1, 0))
    engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert_equal(other.full_state_dict(), engine.full_state_dict())


@pytest.mark.ranks(2)
def test_ranks_that_were_seeded_apart_stay_so(tmp_path):
    engine = begin()
    torch.manual_seed(engine.dp_rank)
    engine.save_checkpoint(tmp_path)
    expected = torch.rand(3)
    engine.load_checkpoint(tmp_path)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.ranks(4)
def test_torchs_own_reader_opens_the_shards(tmp_path):
    engine = begin(GPT2, tp=2, zero=2)
    train(engine, GPT2, range(1))
    engine.save_checkpoint(tmp_path)
    saved = everything(engine)
    wanted = {share.name: saved[share.name] for share in engine.shares.values()}
    wanted |= {f"optimizer/{name}/exp_avg": saved[f"exp_avg of {name}"] for name in wanted}
    found = {name: torch.zeros_like(each) for name, each in wanted.items()}
    reader = dcp.HuggingFaceStorageReader(str(next(tmp_path.glob("shards-*"))))
    dcp.load(found, storage_reader=reader, no_dist=True)
    assert_equal(found, wanted)
