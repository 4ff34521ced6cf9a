"""The tables of transformers' families, by `config.model_type`.

They name no vocabulary: a transformers model tells which its embeddings and its head are.
"""

from dataclasses import replace
from typing import Any

from meshwright.policies.table import (
    GATE_AND_UP,
    KEYS,
    QKV,
    QKV_BY_HEAD,
    QUERIES,
    Layout,
    Policy,
    Region,
    mlp,
)

# Llama, and the families that took its names.

ATTENTION = Region(
    at="*.self_attn",
    heads="config.num_attention_heads",
    kv_heads="config.num_key_value_heads",
    columns={"q_proj": QUERIES, "k_proj": KEYS, "v_proj": KEYS},
    rows=("o_proj",),
    attributes={"num_key_value_groups": "heads/kv_heads"},
)
GATED_MLP = mlp("*", "gate_proj", "up_proj", "down_proj")
PACKED_MLP = Region(at="*.mlp", columns={"gate_up_proj": GATE_AND_UP}, rows=("down_proj",))
EXPERTS = Region(
    at="*.experts", parameters={"gate_up_proj": (1, GATE_AND_UP), "down_proj": (2, QUERIES)}
)

LLAMA = Policy(regions=(ATTENTION, GATED_MLP))
MIXTRAL = Policy(regions=(ATTENTION, EXPERTS))
GLM = Policy(regions=(ATTENTION, PACKED_MLP))

_NORMS_BY_HEAD = {"q_norm.weight": (0, QUERIES), "k_norm.weight": (0, KEYS)}
COHERE = Policy(regions=(replace(ATTENTION, parameters=_NORMS_BY_HEAD), GATED_MLP))

# The low-rank projections before these serve all heads, and stay whole.
LATENT_ATTENTION = Region(
    at="*.self_attn",
    heads="num_heads",
    columns={"q_proj": QUERIES, "q_b_proj": QUERIES, "kv_b_proj": QUERIES},
    rows=("o_proj",),
    attributes={"num_heads": "heads"},
)
DEEPSEEK = Policy(regions=(LATENT_ATTENTION, GATED_MLP, EXPERTS))


def _plain_attention(at: str, heads: str, *layers: str) -> Region:
    """Attention with as many key-value heads as query heads. The last layer is the row."""
    return replace(mlp(at, *layers), heads=heads, attributes={heads: "heads"})


_PROJECTIONS = "q_proj", "k_proj", "v_proj"

GPT2_ATTENTION = Region(
    at="*.attn",
    heads="num_heads",
    columns={"c_attn": QKV},
    rows=("c_proj",),
    attributes={"num_heads": "heads", "split_size": "heads"},
)
GPT2 = Policy(
    regions=(
        GPT2_ATTENTION,
        replace(
            GPT2_ATTENTION,
            at="*.crossattention",
            columns={"q_attn": QUERIES, "c_attn": Layout("kv")},
        ),
        mlp("*.mlp", "c_fc", "c_proj"),
    )
)

GPTJ = Policy(
    regions=(
        _plain_attention("*.attn", "num_attention_heads", *_PROJECTIONS, "out_proj"),
        mlp("*.mlp", "fc_in", "fc_out"),
    )
)

# OPT and Whisper, which have their MLP's layers in the block itself.
OPT = Policy(
    regions=(
        _plain_attention("*_attn", "num_heads", *_PROJECTIONS, "out_proj"),
        mlp("*", "fc1", "fc2"),
    )
)


def _calls_its_row(module: Any) -> bool:
    """With these settings Bloom reads the row's weight, and never calls the layer."""
    return not (module.pretraining_tp > 1 and module.slow_but_exact)


_BLOOM_MLP = mlp("*.mlp", "dense_h_to_4h", "dense_4h_to_h")
BLOOM = Policy(
    regions=(
        Region(
            at="*.self_attention",
            when=_calls_its_row,
            heads="num_heads",
            columns={"query_key_value": QKV_BY_HEAD},
            rows=("dense",),
            attributes={"num_heads": "heads"},
            inputs={"alibi": 0},
        ),
        replace(_BLOOM_MLP, when=_calls_its_row),
    )
)

# One layout serves all three of Falcon's: they differ in the number of key-value heads.
_FALCON_ATTENTION = Region(
    at="*.self_attention",
    heads="num_heads",
    kv_heads="num_kv_heads",
    columns={"query_key_value": QKV_BY_HEAD},
    rows=("dense",),
    attributes={
        "num_heads": "heads",
        "num_kv_heads": "kv_heads",
        "num_key_value_groups": "heads/kv_heads",
    },
)
FALCON = Policy(
    regions=(
        replace(_FALCON_ATTENTION, when=lambda own: own.config.alibi, inputs={"attention_mask": 1}),
        _FALCON_ATTENTION,
        _BLOOM_MLP,
    )
)


def _bert_attention(inner: str) -> Region:
    layers = (f"{inner}.{name}" for name in ("query", "key", "value"))
    return _plain_attention("*attention", f"{inner}.num_attention_heads", *layers, "output.dense")


_BERT_MLP = mlp("*", "intermediate.dense", "output.dense")
BERT = Policy(regions=(_bert_attention("self"), _BERT_MLP))

T5 = Policy(
    regions=(
        replace(
            _plain_attention("*Attention", "n_heads", "q", "k", "v", "o"),
            parameters={"relative_attention_bias.weight": (1, QUERIES)},
        ),
        mlp("*.DenseReluDense", "wi", "wi_0", "wi_1", "wo"),
    )
)

VIT = Policy(
    regions=(
        _plain_attention("*.attention", "num_attention_heads", *_PROJECTIONS, "o_proj"),
        mlp("*.mlp", "fc1", "fc2"),
    )
)

SAM = Policy(
    regions=(
        Region(
            at="*.attn",
            heads="num_attention_heads",
            columns={"qkv": QKV},
            rows=("proj",),
            attributes={"num_attention_heads": "heads"},
        ),
        _plain_attention("*attn*", "num_attention_heads", *_PROJECTIONS, "out_proj"),
        mlp("*.mlp", "lin1", "lin2"),
    )
)

# The language model has its own family's table.
BLIP2 = Policy(
    regions=(
        # The vision tower takes the size of a head from its input, so it needs all of them.
        Region(at="*.self_attn", gathered=("qkv", "projection")),
        mlp("*.mlp", "fc1", "fc2"),
        _bert_attention("attention"),
        _BERT_MLP,
        mlp("*", "intermediate_query.dense", "output_query.dense"),
    )
)

TABLES = {
    "bert": BERT,
    **dict.fromkeys(("blip-2", "blip_2_qformer", "blip_2_vision_model"), BLIP2),
    "bloom": BLOOM,
    "cohere": COHERE,
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), DEEPSEEK),
    "falcon": FALCON,
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), LLAMA),
    **dict.fromkeys(("glm", "glm4"), GLM),
    "gpt2": GPT2,
    "gptj": GPTJ,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA),
    "mixtral": MIXTRAL,
    **dict.fromkeys(("opt", "whisper"), OPT),
    **dict.fromkeys(("sam", "sam_vision_model"), SAM),
    "siglip_vision_model": OPT,  # Gemma 3's vision tower
    "t5": T5,
    "vit": VIT,
}
