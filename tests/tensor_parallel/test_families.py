"""Each family with a table, and some without, equal one process."""

import pytest

from tests.parity import check
from tests.tensor_parallel.cases import small_case, split_names

_BERT = {"num_attention_heads": 3, "hidden_size": 96}
_LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1}
_FALCON = {"num_attention_heads": 6, "hidden_size": 96}
_WHISPER = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "d_model": 256}

# A class, its settings, and a layer of its attention and of its MLP that must be divided.
TABLED = {
    "bert": ("BertForMaskedLM", _BERT, "self.key", "intermediate.dense"),
    "blip2": ("Blip2ForConditionalGeneration", {"image_token_index": 5}, "qkv", "output_query"),
    "bloom": ("BloomForCausalLM", {"n_head": 6, "hidden_size": 48}, "query_key", "dense_4h"),
    "cohere": ("CohereForCausalLM", {"use_qk_norm": True}, "k_norm", "down_proj"),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        {**_LATENT, "q_lora_rank": None, "num_experts_per_tok": 2},
        "kv_b_proj",
        "experts.gate_up_proj",
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT, "q_b_proj", "shared_experts"),
    "falcon": ("FalconForCausalLM", _FALCON, "self_attention.dense", "dense_4h"),
    "gemma": ("GemmaForCausalLM", {}, "k_proj", "down_proj"),
    "gemma2": ("Gemma2ForCausalLM", {"attn_implementation": "eager"}, "k_proj", "down_proj"),
    "gemma3": ("Gemma3ForCausalLM", {}, "k_proj", "down_proj"),
    "glm": ("GlmForCausalLM", {}, "k_proj", "gate_up_proj"),
    "gpt2": ("GPT2LMHeadModel", {"n_head": 3}, "c_attn", "c_fc"),
    "gptj": ("GPTJForCausalLM", {}, "k_proj", "fc_out"),
    "llama": ("LlamaForCausalLM", {"attention_bias": True}, "k_proj", "down_proj"),
    "mistral": ("MistralForCausalLM", {}, "k_proj", "down_proj"),
    "mixtral": ("MixtralForCausalLM", {"output_router_logits": True}, "k_proj", "experts"),
    "opt": ("OPTForCausalLM", {}, "k_proj", "fc2"),
    "qwen2": ("Qwen2ForCausalLM", {}, "k_proj", "down_proj"),
    "qwen3": ("Qwen3ForCausalLM", {}, "k_proj", "down_proj"),
    "sam": ("SamModel", {}, "cross_attn_image_to_token", "lin2"),
    "t5": ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}, "relative_att", "wo"),
    "vit": ("ViTForImageClassification", {}, "k_proj", "fc2"),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER, "encoder_attn", "fc2"),
}
VARIANTS = {
    "bert_pretraining": ("BertForPreTraining", _BERT, "self.key", "predictions.bias"),
    "bert_answers": ("BertForQuestionAnswering", _BERT, "self.key", "word_embeddings"),
    "bloom_body": ("BloomModel", {"n_head": 4}, "query_key", "word_embeddings"),
    "falcon_alibi": (
        "FalconForCausalLM",
        {**_FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
        "query_key",
        "dense_4h",
    ),
    "falcon_groups": (
        "FalconForCausalLM",
        {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 3},
        "query_key",
        "dense_4h",
    ),
    "gpt2_choices": ("GPT2DoubleHeadsModel", {}, "c_attn", "lm_head"),
    "gpt2_tokens": ("GPT2ForTokenClassification", {}, "c_attn", "wte"),
    "llama_classes": ("LlamaForSequenceClassification", {"pad_token_id": 0}, "k_proj", "embed"),
    "t5_gated": ("T5EncoderModel", {"feed_forward_proj": "gated-gelu"}, "relative_att", "wi_1"),
    "whisper_body": ("WhisperModel", _WHISPER, "encoder_attn", "embed_tokens"),
    "whisper_classes": ("WhisperForAudioClassification", _WHISPER, "k_proj", "fc2"),
}
WITHOUT_TABLE = {
    "apertus": ("ApertusForCausalLM", {}, "k_proj", "down_proj"),  # its activation learns
    "gpt_oss": ("GptOssForCausalLM", {}, "sinks", "gate_up_proj_bias"),
    "olmo2": ("Olmo2ForCausalLM", {}, "k_proj", "lm_head"),  # its norms span the heads
    "phi3": ("Phi3ForCausalLM", {}, "qkv_proj", "gate_up_proj"),
    "roberta": ("RobertaForMaskedLM", {}, "self.key", "intermediate.dense"),
}
ALL = TABLED | VARIANTS | WITHOUT_TABLE


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ALL)
def test_family_equals_one_process(family):
    name, settings, *layers = ALL[family]
    divided = split_names(check(small_case(name, **settings), tp=2))
    for layer in layers:
        assert any(layer in each for each in divided), layer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", TABLED)
def test_family_in_a_pipeline(family):
    name, settings, *_ = TABLED[family]
    check(small_case(name, **settings), steps=1, pp=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", TABLED)
def test_family_divided_in_a_pipeline(family):
    name, settings, *_ = TABLED[family]
    check(small_case(name, **settings), steps=1, tp=2, pp=2)
