"""Small models with odd sizes, and batches with unequal shapes and label counts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parity import Case

VOCABULARY = 101
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 2, "n_head": 3, "eos_token_id": 2}
FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, **_NO_DROPOUT, "bos_token_id": 1}),
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 4}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    ),
    "cohere": ("CohereForCausalLM", _DECODER),
    "granite": ("GraniteForCausalLM", {**_DECODER, "logits_scaling": 3.0}),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "output_router_logits": True}),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 48, "n_head": 6}),
    "opt": (
        "OPTForCausalLM",
        {**_DECODER, "ffn_dim": 80, "word_embed_proj_dim": 48, "dropout": 0.0},
    ),
    "bert": (
        "BertForMaskedLM",
        {**_DECODER, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "bart": (
        "BartForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": 48,
            "dropout": 0.0,
            "encoder_layers": 1,
            "decoder_layers": 2,
            "encoder_ffn_dim": 80,
            "decoder_ffn_dim": 80,
        },
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": 48,
            "d_kv": 8,
            "d_ff": 80,
            "num_layers": 2,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        },
    ),
}


def stock_model(family, **changes):
    import transformers

    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**{**settings, **changes})).train()


def checkpointing_mixtral():
    model = stock_model("mixtral")
    model.gradient_checkpointing_enable()
    return model


def text_batch(generator):
    def draw(low, high):
        return int(torch.randint(low, high, (), generator=generator))

    rows, length = draw(1, 4), draw(6, 20)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    labels = ids.masked_fill(torch.arange(length) < draw(0, length - 3), -100)
    if draw(0, 2):
        return {"input_ids": ids, "labels": labels}
    mask = torch.ones_like(ids)
    mask[0, -2:], labels[0, -2:] = 0, -100
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}


def stock_case(family, **changes):
    return Case(partial(stock_model, family, **changes), text_batch)


class Classifier(nn.Module):
    """Calls layers twice. `rare` serves some batches, `never` none, and `frozen` does not train."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.frozen = nn.Linear(7, 13).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(13, 13), nn.Tanh()) for _ in range(2))
        self.rare, self.never, self.out = nn.Linear(13, 13), nn.Linear(3, 3), nn.Linear(13, 5)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, labels=None, rare=False):
        hidden = self.frozen(x) * self.gain
        for layer in [*self.layers, *self.layers]:
            if self.reentrant is None:
                hidden = layer(hidden)
            else:
                hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
        logits = self.out(self.rare(hidden) if rare else hidden)
        return logits if labels is None else F.cross_entropy(logits, labels)


def classifier_batch(generator):
    rows = int(torch.randint(2, 9, (), generator=generator))
    labels = torch.randint(5, (rows,), generator=generator)
    labels[rows // 2 + 1 :] = -100
    return {"x": torch.randn(rows, 7, generator=generator), "labels": labels, "rare": rows % 3 == 0}


CLASSIFIER = Case(Classifier, classifier_batch)


class ThreeLinears(nn.Module):
    """Three linear layers, applied as 1, 2, 1, 2, 3."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.three = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 10)

    def forward(self, x):
        return self.three(self.two(self.one(self.two(self.one(x)))))


def _convolution(inputs, outputs, size, stride):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def resnet18(width=64):
    """He et al.'s 18-layer network, for ten classes."""
    widths = [width, *(width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8))]
    return nn.Sequential(
        _convolution(3, width, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 10),
    )
