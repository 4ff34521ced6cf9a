"""What is damaged, partial, newer or of another model is refused on all ranks, unloaded."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.checkpoint import CheckpointError, latest, manifest, saving, shards
from meshwright.checkpoint.manifest import MANIFEST, read_manifest
from tests.checkpoint.runs import adam, assert_equal, begin, everything, on_first_rank, train
from tests.models import CLASSIFIER, Classifier
from tests.parity import Case


def assert_refused(engine, folder, message):
    before, generator = everything(engine), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        engine.load_checkpoint(folder)
    assert_equal(everything(engine), before)
    assert torch.equal(torch.get_rng_state(), generator)


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


@pytest.mark.ranks(2)
def test_damage_to_any_file_is_refused_by_its_name(tmp_path):
    engine = begin()
    train(engine, CLASSIFIER, range(1))
    with mock.patch.object(shards, "BLOCK", 256), mock.patch.object(saving, "BLOCK", 256):
        engine.save_checkpoint(tmp_path)
    train(engine, CLASSIFIER, range(1, 2))
    contents = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.*"))}
    assert len(contents) >= 4
    for path, data in contents.items():
        places = (0, 20, len(data) // 2, len(data) - 1)
        for damaged in [*(flipped(data, place) for place in places), data[:-1], data + b" ", b""]:
            on_first_rank(partial(path.write_bytes, damaged))
            assert_refused(engine, tmp_path, path.name)
        on_first_rank(path.unlink)
        assert_refused(engine, tmp_path, path.name)
        on_first_rank(partial(path.write_bytes, data))
    engine.load_checkpoint(tmp_path)


@pytest.mark.ranks(1)
def test_every_bit_of_the_manifest_counts(tmp_path):
    begin().save_checkpoint(tmp_path, extra={"rate": 1e-30, "name": "é"})
    data = (tmp_path / MANIFEST).read_bytes()
    for place in range(len(data)):
        for bit in range(8):
            with (
                mock.patch("pathlib.Path.read_bytes", partial(flipped, data, place, bit)),
                pytest.raises(CheckpointError),
            ):
                read_manifest(tmp_path)


@pytest.mark.ranks(1)
def test_a_partial_checkpoint_is_passed_over_and_a_newer_one_is_not(tmp_path):
    engine = begin()
    for name in ("one", "two"):
        engine.save_checkpoint(tmp_path / name)
    next((tmp_path / "two").rglob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match="Passing over .*two"):
        assert latest(tmp_path) == tmp_path / "one"
    assert_refused(engine, tmp_path / "none", "none is no checkpoint")

    with mock.patch.object(manifest, "VERSION", 2):
        engine.save_checkpoint(tmp_path / "two")
    assert_refused(engine, tmp_path / "two", "version 2, which is newer")
    for call, place in [(latest, tmp_path), (engine.save_checkpoint, tmp_path / "two")]:
        with pytest.raises(CheckpointError, match="Upgrade"):
            call(place)


def changed(change):
    def model():
        change(built := Classifier())
        return built

    return {"case": Case(model, CLASSIFIER.batch)}


def grouped(first):
    def optimizer(parameters):
        parameters = list(parameters)
        return adam([{"params": parameters[:first]}, {"params": parameters[first:]}])

    return {"optimizer": optimizer}


MISMATCHES = {
    r"out.bias is of shape \(5,\) there and of shape \(6,\)": changed(
        lambda model: setattr(model, "out", nn.Linear(13, 6))
    ),
    "never.bias is of shape .* there and missing here": changed(
        lambda model: delattr(model, "never")
    ),
    "mean is missing there": changed(lambda model: model.register_buffer("mean", torch.ones(2))),
    "rare.weight is of shape .* there and tied to layers.0.0.weight": changed(
        lambda model: setattr(model.rare, "weight", model.layers[0][0].weight)
    ),
    "optimizer is Adam there and SGD here": {"optimizer": mw.HybridSGD},
    "scheduler is MultiStepLR there and missing here": {"scheduled": False},
    "2 groups there and 1 here": {"optimizer": adam},
    "frozen.bias is in group 1 of the optimizer there and in group 0": grouped(3),
}


@pytest.mark.ranks(2)
def test_another_model_optimizer_or_scheduler_is_refused(tmp_path):
    begin(**grouped(2)).save_checkpoint(tmp_path / "trained")
    for message, differences in MISMATCHES.items():
        assert_refused(begin(seed=1, **grouped(2) | differences), tmp_path / "trained", message)
    begin(optimizer=None).save_checkpoint(tmp_path / "frozen")
    assert_refused(begin(seed=1), tmp_path / "frozen", "optimizer is missing there")
