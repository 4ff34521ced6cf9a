"""The whole model's state, in and out of an engine."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from meshwright.sharding import Parameters
from tests.checkpoint.runs import Counting, assert_equal
from tests.models import resnet18, stock_case, stock_model
from tests.parity import assert_same, start

TEXT = stock_case("gpt2").microbatches(0, 0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_plain_transformers_opens_the_master_weights(family, tmp_path):
    engine = start(stock_model(family).bfloat16(), precision="bf16", zero=2)
    engine.train_step(TEXT)
    engine.save_pretrained(tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert loaded.dtype == torch.float32
    assert_same(loaded.state_dict(), engine.full_state_dict(), (0, 0))
    assert not engine.train_step(TEXT).skipped


@pytest.mark.ranks(2)
def test_saving_again_replaces_the_weights_and_nothing_else(tmp_path):
    engine = start(stock_model("gpt2"))
    if engine.dp_rank == 0:
        stock_model("gpt2").save_pretrained(tmp_path, max_shard_size="50KB")
        (tmp_path / "notes.txt").write_text("mine")
    engine.save_pretrained(tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    with pytest.raises(OSError, match=r"Could not save the model in .*notes\.txt"):
        engine.save_pretrained(tmp_path / "notes.txt")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_loading_is_exact_and_all_or_nothing(precision):
    engine, other = start(resnet18(4), precision=precision), resnet18(4)
    other(torch.randn(2, 3, 40, 40))
    before, state = engine.full_state_dict(), other.state_dict()
    for wrong in ({"13.bias": torch.ones(3)}, {"stray": torch.ones(3)}):
        with pytest.raises(RuntimeError, match=next(iter(wrong))):
            engine.load_state_dict(state | wrong)
    assert_same(engine.full_state_dict(), before, (0, 0))

    del state["13.bias"]
    assert engine.load_state_dict(state, strict=False).missing_keys == ["13.bias"]
    assert_same(engine.full_state_dict(), before | state, (0, 0))
    weight = engine.model[13].weight
    assert torch.equal(weight.cpu(), state["13.weight"].to(weight.dtype))


@pytest.mark.ranks(2)
def test_one_name_of_a_tied_parameter_is_enough_and_the_tie_holds():
    engine, state = start(stock_model("gpt2")), stock_model("gpt2").state_dict()
    engine.load_state_dict({name: state[name] for name in state if name != "lm_head.weight"})
    assert_same(engine.full_state_dict(), state, (0, 0))
    assert engine.model.lm_head.weight is engine.model.transformer.wte.weight


@pytest.mark.ranks(2)
def test_loading_gathers_nothing_unless_the_model_has_a_say_in_it():
    def doubled(module, state, prefix, *_):
        state[f"{prefix}weight"] = 2 * state.pop(f"{prefix}halves")

    engine, state = start(resnet18(4), zero=2), resnet18(4).state_dict()
    with mock.patch.object(Parameters, "join", side_effect=AssertionError):
        engine.load_state_dict(state)
    assert_same(engine.full_state_dict(), state, (0, 0))

    engine.model[13].register_load_state_dict_pre_hook(doubled)
    state["13.halves"] = state.pop("13.weight")
    engine.load_state_dict(state)
    assert torch.equal(engine.full_state_dict()["13.weight"], 2 * state["13.halves"])


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_on_one_rank_is_loaded_on_none():
    engine, state = start(Counting()), Counting().state_dict() | {"_extra_state": {"calls": 3}}
    before = engine.full_state_dict()
    with pytest.raises(RuntimeError, match=r"(?s)on rank 1.*stray"):
        engine.load_state_dict(state | ({"stray": torch.ones(1)} if engine.dp_rank else {}))
    assert_equal(engine.full_state_dict(), before)
