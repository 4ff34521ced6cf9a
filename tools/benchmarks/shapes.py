"""Decoders of known sizes, for benchmarks that use random weights."""

from transformers import LlamaConfig

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512, True),
    "0.5b": (896, 4864, 24, 14, 2, 151936, True),  # Qwen2.5's
    "1.5b": (1536, 8960, 28, 12, 2, 151936, True),
    "2.4b": (2560, 6912, 28, 20, 20, 32000, False),
    "6b": (4096, 11008, 28, 32, 32, 32000, False),  # Llama 2's smallest, less four layers
}


def settings_of(shape: str) -> dict[str, int | bool]:
    return dict(zip(_FIELDS, SHAPES[shape], strict=True)) | {"use_cache": False}


def llama_config(shape: str, layers: int | None = None) -> LlamaConfig:
    settings = settings_of(shape)
    return LlamaConfig(**settings | {"num_hidden_layers": layers or settings["num_hidden_layers"]})
