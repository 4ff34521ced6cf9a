"""One file for the model and one for the optimizer, to and from plain PyTorch."""

import argparse
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_model

import meshwright as mw
from meshwright.checkpoint import CheckpointError
from tests.checkpoint.runs import (
    GPT2,
    adam,
    assert_equal,
    begin,
    everything,
    names_in,
    no_room,
    on_first_rank,
    train,
)
from tests.models import CLASSIFIER, VOCABULARY, stock_model
from tests.parity import EXACT, assert_same, plain_backward, start


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_an_actors_next_step_equals_an_uninterrupted_runs(zero, tmp_path):
    def actor(seed):
        torch.manual_seed(seed)
        with mw.lazy_init():
            model = stock_model("gpt2", n_embd=128, n_layer=4, n_head=4)
        half = {"precision": "fp16", "initial_scale": 2**5} if zero else {}
        return start(model, mw.HybridAdam, zero=zero, **half)

    def step(engine, number):
        generator = torch.Generator().manual_seed(2 * number + engine.dp_rank)
        ids = torch.randint(VOCABULARY, (2, 10), generator=generator).to(engine.device)
        scores = engine(ids).logits[:, :-1].float().log_softmax(-1)
        engine.backward(scores.gather(-1, ids[:, 1:, None]).sum())
        assert not engine.step().skipped

    engine, from_files, from_folder = map(actor, range(3))
    step(engine, 0)
    engine.save_model(tmp_path / "model.pt")
    engine.save_optimizer(tmp_path / "optimizer.pt")
    engine.save_checkpoint(tmp_path / "all")
    from_files.load_model(tmp_path / "model.pt", strict=False)
    from_files.load_optimizer(tmp_path / "optimizer.pt")
    from_folder.load_checkpoint(tmp_path / "all")
    for each in (engine, from_files, from_folder):
        step(each, 1)
    assert_equal(everything(from_files), everything(engine))
    assert_equal(everything(from_folder), everything(engine))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("case", "layout", "name"),
    [
        (GPT2, {"tp": 2}, "model.safetensors"),
        (GPT2, {"pp": 2}, "model.pt"),
        (CLASSIFIER, {"zero": 3}, "model.bin"),
    ],
)
def test_plain_pytorch_takes_over_and_hands_back(case, layout, name, tmp_path):
    files = tmp_path / name, tmp_path / "optimizer.pt"
    is_safetensors = name.endswith(".safetensors")
    engine = begin(case, scheduled=False, **layout)
    train(engine, case, range(2))
    engine.save_model(files[0])
    engine.save_optimizer(files[1])
    assert names_in(tmp_path) == [name, "optimizer.pt"]

    plain = case.model()
    optimizer = torch.optim.AdamW(plain.parameters())
    plain.load_state_dict((load_file if is_safetensors else torch.load)(files[0]))
    optimizer.load_state_dict(torch.load(files[1]))
    assert_equal(plain.state_dict(), engine.full_state_dict())

    def step_both(engine, number):
        train(engine, case, [number])
        generator = torch.Generator().manual_seed(number)
        plain_backward(plain, [case.batch(generator) for _ in range(4)])
        optimizer.step()
        optimizer.zero_grad()
        assert_same(engine.full_state_dict(), plain.state_dict(), EXACT)

    def save_plainly():
        if is_safetensors:
            save_model(plain, files[0])  # which leaves out one name of the tied weight
        else:
            torch.save(plain.state_dict(), files[0], _use_new_zipfile_serialization=".pt" in name)
        torch.save(optimizer.state_dict(), files[1])

    step_both(engine, 2)
    on_first_rank(save_plainly)
    engine = begin(case, mw.HybridAdam, seed=1, scheduled=False, **layout)
    engine.load_model(files[0])
    engine.load_optimizer(files[1])
    step_both(engine, 3)


@pytest.mark.ranks(2)
def test_files_that_do_not_fit_change_nothing(tmp_path):
    engine, path = begin(), tmp_path / "file.pt"
    train(engine, CLASSIFIER, range(1))
    before, plain = everything(engine), CLASSIFIER.build()

    def state_of(optimizer):
        plain_backward(plain, CLASSIFIER.microbatches(0, 0))
        optimizer.step()
        return optimizer.state_dict()

    weights, parameters = plain.state_dict(), list(plain.parameters())
    loosely = partial(engine.load_model, strict=False)
    for load, contents, message in [
        (engine.load_model, weights | {"out.bias": torch.ones(2)}, "size mismatch for out.bias"),
        (engine.load_model, {"gain": torch.ones(())}, "Missing key"),
        (engine.load_model, weights | {"stray": torch.ones(2)}, "Unexpected key.*stray"),
        (loosely, {"model": weights}, "none of the model's parameters"),
        (loosely, weights | {"settings": argparse.Namespace()}, "running code"),
        (loosely, [1], "holds a list"),
        (engine.load_optimizer, weights, "not an optimizer's"),
        (engine.load_optimizer, state_of(adam(parameters[1:])), r"\[12\] parameters there"),
        (engine.load_optimizer, state_of(adam(parameters[::-1])), "exp_avg of gain is of shape"),
        (engine.load_optimizer, state_of(torch.optim.SGD(parameters)), "setting betas"),
        (engine.load_optimizer, state_of(torch.optim.Adamax(parameters)), "exp_inf"),
    ]:
        on_first_rank(partial(torch.save, contents, path))
        with pytest.raises((CheckpointError, RuntimeError), match=message):
            load(path)
        assert_equal(everything(engine), before)
    with pytest.raises(CheckpointError, match="use load_checkpoint"):
        engine.load_model(tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "optimizer.pt"])
def test_a_full_disk_keeps_the_earlier_file(name, tmp_path):
    engine, path = begin(), tmp_path / name
    save = getattr(engine, f"save_{path.stem}")
    save(path)
    earlier = path.read_bytes()
    train(engine, CLASSIFIER, range(1))
    with no_room(), pytest.raises(OSError, match=f"Could not save .*{name}.*too large"):
        save(path)
    assert path.read_bytes() == earlier and names_in(tmp_path) == [name]
