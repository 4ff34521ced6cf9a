"""Tensor parallelism with uneven shares, and beside the engine's other settings."""

import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from meshwright.mesh import current_world
from tests.models import VOCABULARY, stock_case, stock_model, text_batch
from tests.parity import Case, assert_same, check, gradients_of, own_loss, plain_backward, start
from tests.tensor_parallel.cases import Decoder, small_case, split_names


def batches(count=2):
    generator = torch.Generator().manual_seed(0)
    return [text_batch(generator) for _ in range(count)]


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (10, 5), (4, 1), (6, 2)])
def test_heads_need_not_divide(heads, kv_heads):
    """Qwen3's query and key norms see only some heads, and the norm counts them once."""
    tp = current_world().size
    case = stock_case("qwen3", num_attention_heads=heads, num_key_value_heads=kv_heads)
    divided = split_names(check(case, tp=tp, clip_grad_norm=0.1))
    assert "model.layers.0.self_attn.q_proj.weight" in divided
    assert ("model.layers.0.self_attn.k_proj.weight" in divided) == (kv_heads >= tp)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CohereForCausalLM", {"num_key_value_heads": 2, "use_qk_norm": True}),
        (
            "FalconForCausalLM",
            {"num_attention_heads": 6, "hidden_size": 96, "num_kv_heads": 3, "alibi": True}
            | {"new_decoder_architecture": True, "bias": True},
        ),
        ("Phi3ForCausalLM", {"num_key_value_heads": 2}),
    ],
)
def test_ranks_share_a_key_value_head(name, settings):
    check(small_case(name, **settings), tp=4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("zero", [0, 1, 2])
def test_with_data_parallelism(zero):
    check(stock_case("llama"), tp=2, zero=zero, clip_grad_norm=0.1)


@pytest.mark.ranks(2, backends=("native", "gloo"))
@pytest.mark.parametrize("settings", [{"fused": False}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_with_other_settings(family, settings):
    check(stock_case(family), tp=2, **settings)


@pytest.mark.ranks(2)
def test_compiled():
    case = replace(stock_case("llama", num_hidden_layers=1), count=lambda step, rank: 1)
    # Tracing is what could go wrong here, and generating code would take a minute.
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        check(case, steps=1, tp=2, compile=True, recompute=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision": "bf16"}, 0.03),
        ({"precision": "bf16", "autocast": True}, 0.03),
        ({"precision": "fp16", "initial_scale": 256}, 0.004),
        ({"precision": "fp16", "initial_scale": 256, "autocast": True}, 0.004),
        ({"precision": "fp8"}, 0.3),  # half of the 48 features of attention do not fit fp8
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_precisions(family, settings, tolerance):
    """The tolerance is for the whole gradient, and is about ten roundings of the type."""
    plain = stock_model(family)
    engine = start(copy.deepcopy(plain), tp=2, **settings)
    loss = plain_backward(plain, batches())
    engine.forward_backward(batches())
    ours, expected = engine.full_gradients(), gradients_of(plain)
    error = torch.cat([(ours[name].cpu() - expected[name]).flatten() for name in expected]).norm()
    assert error <= tolerance * torch.nn.utils.get_total_norm(expected.values())
    assert engine.step().loss == pytest.approx(loss, rel=tolerance / 10)


@pytest.mark.ranks(2, 3)
def test_a_plain_module_with_its_own_policy():
    engine = check(Case(Decoder, text_batch), tp=current_world().size)
    assert {"tokens.weight", "head.bias", "blocks.1.qkv.bias"} <= split_names(engine)


class Wrapper(nn.Module):
    """Two towers of different families."""

    def __init__(self):
        super().__init__()
        self.first, self.second = stock_model("gpt2"), stock_model("granite")

    def forward(self, **batch):
        return self.first(**batch).loss + self.second(**batch).loss


@pytest.mark.ranks(2)
def test_models_inside_a_module():
    def plain_loss(model, batch):
        return model(**batch), own_loss(model.first, batch)[1]

    divided = split_names(check(Case(Wrapper, text_batch, plain_loss), tp=2))
    assert {"first.lm_head.weight", "second.model.layers.0.mlp.up_proj.weight"} <= divided


@pytest.mark.ranks(2)
def test_low_rank_adapters():
    peft = pytest.importorskip("peft")

    def adapted():
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(stock_model("llama", num_key_value_heads=1), settings)

    def plain_loss(model, batch):
        return own_loss(model.get_base_model(), batch)

    divided = split_names(check(Case(adapted, text_batch, plain_loss), tp=2))
    for part in ("q_proj.base_layer", "q_proj.lora_B", "o_proj.lora_A"):
        assert any(part in name for name in divided)


@pytest.mark.ranks(2)
def test_an_input_gets_its_whole_gradient():
    plain = stock_model("llama")
    engine = start(copy.deepcopy(plain), tp=2)
    labels = torch.randint(VOCABULARY, (2, 7))
    ours = torch.randn(2, 7, 48, requires_grad=True)
    expected = ours.detach().requires_grad_()
    plain(inputs_embeds=expected, labels=labels).loss.backward()
    engine.backward(engine(inputs_embeds=ours, labels=labels).loss)
    assert_same({"input": ours.grad}, {"input": expected.grad})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "t5"])
def test_generation_with_a_cache(family):
    plain = stock_model(family).eval()
    engine = start(copy.deepcopy(plain), None, tp=2)
    prompt = torch.randint(3, VOCABULARY, (2, 5))
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = plain.generate(prompt, **options)
    ours = engine.model.generate(prompt.to(engine.device), **options)
    assert_same(dict(enumerate(ours.logits)), dict(enumerate(expected.logits)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_saved_model_opens_in_transformers(family, tmp_path):
    plain = stock_model(family)
    start(copy.deepcopy(plain), tp=2).save_pretrained(tmp_path)
    opened = type(plain).from_pretrained(tmp_path)
    assert_same(opened.state_dict(), plain.state_dict(), (0, 0))
