import errno
import json
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from meshwright import hf
from meshwright.hf.shards import Shards
from tests.models import FAMILIES, stock_model


class Sharded:
    """Takes a model's values away, as an engine does, and hands them out by name."""

    def __init__(self, model):
        self.model, self.asked, self.alive, self.most_alive = model, [], [], 0
        self.values = {name: each.clone() for name, each in model.state_dict().items()}
        for parameter in model.parameters():
            parameter.data = torch.full((1,), torch.nan, dtype=torch.bfloat16)

    def fetch(self, name):
        tensor = self.values[name].clone()
        self.asked.append(name)
        self.alive.append(weakref.ref(tensor.untyped_storage()))
        self.most_alive = max(self.most_alive, sum(each() is not None for each in self.alive))
        return tensor

    def export(self, folder, writes=True, **options):
        self.asked = []
        entries = {name: (each.shape, each.dtype) for name, each in self.values.items()}
        hf.export(self.model, folder, entries, self.fetch, writes, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folder_is_what_transformers_writes(family, tmp_path):
    model, ours, theirs = stock_model(family), tmp_path / "ours", tmp_path / "theirs"
    model.save_pretrained(theirs)
    sharded = Sharded(model)
    sharded.export(ours)
    assert sharded.most_alive == 1 and len(set(sharded.asked)) == len(sharded.asked)
    weights = [load_file(folder / "model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert contents(ours) | {"model.safetensors": 0} == contents(theirs) | {"model.safetensors": 0}
    assert all(each.shape == (1,) for each in model.parameters())


def test_shards_replace_earlier_weights_and_nothing_else(tmp_path):
    model = stock_model("mixtral").bfloat16()
    model.model.norm.float()
    sharded = Sharded(model)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / ".saving-killed").mkdir()
    for limit in (10**9, 50_000, 200_000, 200_000, 10**9):
        sharded.export(tmp_path, max_shard_bytes=limit)
        names = set(contents(tmp_path)) - {"config.json", "generation_config.json"}
        weights = {"model.safetensors"}
        if limit < 10**9:
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            weights = {"model.safetensors.index.json", *index["weight_map"].values()}
            assert len(weights) > 2
        assert names == weights | {"tokenizer.json"}
        loaded = type(model).from_pretrained(tmp_path)
        assert loaded.dtype == torch.bfloat16
        expected = {name: each.bfloat16() for name, each in sharded.values.items()}
        torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


def test_a_full_disk_keeps_the_old_model_and_the_ranks_in_step(tmp_path, monkeypatch):
    Sharded(stock_model("llama")).export(tmp_path)
    before, sharded = contents(tmp_path), Sharded(stock_model("llama"))
    sharded.export(tmp_path / "unused", writes=False)
    of_other_ranks, write = sharded.asked, Shards.write

    def write_three(*args):
        if len(sharded.asked) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*args)

    monkeypatch.setattr(Shards, "write", write_three)
    for folder, reason in ((tmp_path, "No space"), (tmp_path / "config.json", "exists")):
        with pytest.raises(OSError, match=reason):
            sharded.export(folder)
        assert sharded.asked == of_other_ranks
        assert contents(tmp_path) == before


def test_nothing_is_fetched_after_a_fetch_has_failed(tmp_path):
    sharded = Sharded(stock_model("llama"))
    calls = []

    def fetch(name):
        calls.append(name)
        raise TimeoutError

    sharded.fetch = fetch
    with pytest.raises(TimeoutError):
        sharded.export(tmp_path)
    assert len(calls) == 1 and not contents(tmp_path)


class SavesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.two.weight = self.one.weight

    def save_pretrained(self, folder):
        assert self.two.weight is self.one.weight
        state = {name: each.clone() for name, each in self.state_dict().items()}
        save_file(state, f"{folder}/own.safetensors")


def test_a_models_own_save_pretrained_sees_whole_tensors(tmp_path):
    sharded = Sharded(SavesItself())
    sharded.export(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "own.safetensors"), sharded.values)
    assert "two.weight" not in sharded.asked


@pytest.mark.parametrize("build", [SavesItself, lambda: stock_model("gpt2")])
def test_files_have_ordinary_permissions(build, tmp_path):
    before = os.umask(0o027)
    try:
        Sharded(build()).export(tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}
