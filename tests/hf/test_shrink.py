"""Shrunken models and made-up inputs, for each kind of config and head."""

import copy

import pytest
import torch
import transformers
from torch import nn

from meshwright import UnsupportedError, hf

WITH_LOSS = {
    "GPT2LMHeadModel": {},
    "DeepseekV3ForCausalLM": {},
    "JambaForCausalLM": {},
    "Gemma3nForCausalLM": {},
    "BertForPreTraining": {},
    "BertForQuestionAnswering": {},
    "BertForMultipleChoice": {},
    "BertForTokenClassification": {"num_labels": 5},
    "BertForSequenceClassification": {"num_labels": 1},
    "T5ForConditionalGeneration": {},
    "ViTForImageClassification": {},
    "WhisperForConditionalGeneration": {"apply_spec_augment": True, "encoder_layerdrop": 0.5},
    "WhisperForAudioClassification": {},
    "Blip2ForConditionalGeneration": {"image_token_index": 50265},
}


def shrink(name, layers=4, **settings):
    model_class = getattr(transformers, name)
    return hf.shrunken(model_class, model_class.config_class(**settings), layers=layers)


def example(model, **options):
    return hf.example_batch(model, torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize("name", WITH_LOSS)
def test_a_shrunken_model_is_small_and_has_a_loss_that_is_not_random(name):
    model = shrink(name, **WITH_LOSS[name])
    assert type(model).__name__ == name
    assert model.training
    assert sum(each.numel() for each in model.parameters()) < 1e7
    batch = example(model, rows=3, length=9, labels=True)
    first, second = model(**batch).loss, model(**batch).loss
    assert first.isfinite()
    assert first == second


@pytest.mark.parametrize("name", ["SamModel", "WhisperModel", "T5EncoderModel"])
def test_a_model_without_a_loss_gets_no_labels(name):
    model = shrink(name)
    batch = example(model, rows=3, labels=True)
    assert "labels" not in batch
    assert len(model(**batch)[0]) == 3


def test_heads_flags_and_kinds_of_layer_stay_and_the_config_is_untouched():
    config = transformers.Gemma3TextConfig(
        num_attention_heads=9, num_key_value_heads=3, hidden_size=576
    )
    config.attention_bias, config.dtype = True, torch.bfloat16
    before = copy.deepcopy(config.to_dict())
    model = hf.shrunken(transformers.Gemma3ForCausalLM, config)
    small = model.config
    assert config.to_dict() == before
    assert (small.num_attention_heads, small.num_key_value_heads) == (9, 3)
    assert len(model.model.layers) == 4
    assert set(small.layer_types) == {"sliding_attention", "full_attention"}
    assert small.vocab_size == 127
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[0].self_attn.q_proj.bias is not None
    assert all(each.dtype == torch.float32 and each.std() > 0 for each in model.parameters())


def test_kinds_that_a_count_or_a_period_gives_stay():
    layers = shrink("DeepseekV3ForCausalLM", first_k_dense_replace=5).model.layers
    assert [hasattr(each.mlp, "experts") for each in layers] == [False, False, True, True]
    layers = shrink("JambaForCausalLM").model.layers
    assert {hasattr(each, "mamba") for each in layers} == {False, True}


@pytest.mark.parametrize(("original", "asked", "expected"), [(2, 4, 2), (12, 4, 4), (12, 8, 8)])
def test_the_depth_is_as_asked_where_the_original_has_it(original, asked, expected):
    assert len(shrink("GPT2Model", layers=asked, n_layer=original).h) == expected


def test_the_seed_decides_the_weights():
    def weights(seed):
        torch.manual_seed(seed)
        return nn.utils.parameters_to_vector(shrink("GPT2Model").parameters())

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_a_model_that_cannot_run_small_is_refused_with_its_error():
    with pytest.raises(UnsupportedError, match=r"XmodModel cannot be shrunk.*language unknown"):
        shrink("XmodModel")


def test_inputs_have_the_real_size_and_need_no_weights():
    with torch.device("meta"):
        model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    shapes = {name: each.shape for name, each in example(model, length=5, labels=True).items()}
    assert shapes == {
        "input_features": (2, 80, 3000),
        "decoder_input_ids": (2, 5),
        "labels": (2, 5),
    }


def test_other_modules_get_no_inputs():
    assert example(nn.Linear(2, 2)) is None
    assert example(nn.Sequential(shrink("GPT2Model"))) is None
