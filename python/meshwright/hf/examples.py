"""Made-up inputs and labels for a transformers model, from its config and its signature alone."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.hf.models import pretrained_models

Batch = dict[str, Any]

_PREDICTS_TOKENS = (
    r".*(LM|LMHeadModel|Generation|LMModel|Decoder|ForPreTraining|Seq2Seq|Transcription)"
)
_NEEDS_IMAGE_AND_TEXT = r"(CLIP|Siglip)Model|GitForCausalLM"
_WAVEFORM_SAMPLES = 320  # for each position, after the usual convolutions


def example_batch(
    model: nn.Module,
    generator: torch.Generator,
    rows: int = 2,
    length: int = 16,
    labels: bool = False,
) -> Batch | None:
    """Keyword inputs on the CPU, or None if `model` is no transformers model that we can feed.

    Text has `length` tokens. With `labels`, a model that has a loss gets labels that fit its head.
    """
    stock = next(iter(pretrained_models(model)), None)
    # An adapter library's wrapper passes its inputs on, and answers for the model's attributes.
    if stock is None or getattr(model, "config", None) is not stock.config:
        return None
    example = _Example(stock, generator, rows, length)
    batch = example.inputs()
    if batch is None or not example.required <= batch.keys():
        return None
    return batch | example.labels(batch) if labels else batch


@dataclass
class _Example:
    model: Any
    generator: torch.Generator
    rows: int
    length: int

    def __post_init__(self) -> None:
        self.config = self.model.config
        self.text = self.config.get_text_config()
        _, *parameters = inspect.signature(type(self.model).forward).parameters.values()
        named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.accepted = {each.name for each in named}
        self.required = {each.name for each in named if each.default is each.empty}

    def inputs(self) -> Batch | None:
        main = self.model.main_input_name
        wanted = self.required | ({main} if isinstance(main, str) else set(main))
        if self._is(_NEEDS_IMAGE_AND_TEXT):
            wanted |= self.accepted & {"input_ids", "pixel_values"}
        wanted = wanted & self.accepted or self.accepted & {"input_ids"}
        if "decoder_input_ids" in self.accepted and self.text.is_encoder_decoder:
            wanted.add("decoder_input_ids")
        if "input_points" in self.accepted:
            wanted |= {"pixel_values", "input_points"}
        makers = {
            "input_ids": self._prompt,
            "decoder_input_ids": self._tokens,
            "pixel_values": self._images,
            "input_points": self._points,
            "input_features": self._spectrogram,
            "input_values": self._waveform,
        }
        try:
            batch = {name: make() for name, make in makers.items() if name in wanted}
        except (AttributeError, TypeError):  # the config does not give the sizes
            return None
        if "pixel_values" in batch and "input_ids" in batch:
            batch["input_ids"] = self._after_image_tokens(batch["input_ids"])
        return batch or None

    def labels(self, batch: Batch) -> Batch:
        if "start_positions" in self.accepted:
            ends = ("start_positions", "end_positions")
            return {name: self._integers(self.length, self.rows) for name in ends}
        if "labels" not in self.accepted:
            return {}
        if self._is("ForMultipleChoice"):
            return {"labels": self._integers(2, self.rows)}
        if self._is("ForTokenClassification"):
            return {"labels": self._integers(self.config.num_labels, self.rows, self.length)}
        if self._is("Classification|ForNextSentencePrediction"):
            return {"labels": self._classes()}
        text = batch.get("decoder_input_ids", batch.get("input_ids"))
        if text is None or not (self.model.can_generate() or self._is(_PREDICTS_TOKENS + "$")):
            return {}
        if self._is("ForPreTraining") and self.model.get_output_embeddings() is None:
            return {"labels": self._integers(2, *text.shape)}  # which tokens were replaced
        if codebooks := self._codebooks():
            return {"labels": self._tokens(self.rows, self.length, codebooks)}
        labels = {"labels": self._tokens(*text.shape)}
        for name in self.accepted & {"next_sentence_label", "sentence_order_label"}:
            labels[name] = self._integers(2, self.rows)
        return labels

    def _is(self, pattern: str) -> bool:
        return any(re.search(pattern, each.__name__) for each in type(self.model).__mro__[:2])

    def _integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self.generator, device="cpu")

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def _tokens(self, *shape: int) -> Tensor:
        """Ordinary tokens: special ones may stand for padding, or for an image."""
        fields = [*vars(self.config).items(), *vars(self.text).items()]
        special = [
            token
            for name, value in fields
            if re.search(r"token_(id|index)$|pad_index", name)
            for token in (value if isinstance(value, list | tuple) else [value])
        ]
        ordinary = [each for each in range(min(self.text.vocab_size, 1000)) if each not in special]
        choices = self._integers(len(ordinary), *(shape or (self.rows, self.length)))
        return torch.tensor(ordinary, device="cpu")[choices]

    def _prompt(self) -> Tensor:
        if self._is("ForMultipleChoice"):
            return self._tokens(self.rows, 2, self.length)
        tokens = self._tokens(self.rows * (self._codebooks() or 1), self.length)
        if self.text.is_encoder_decoder and self._is("ForSequenceClassification"):
            tokens[:, -1] = self.text.eos_token_id  # where the head reads
        return tokens

    def _codebooks(self) -> int:
        """How many streams of tokens a decoder of audio reads and predicts side by side."""
        return len(getattr(self.model, "lm_heads", ()))

    def _after_image_tokens(self, tokens: Tensor) -> Tensor:
        token = getattr(self.config, "image_token_id", None)
        count = getattr(self.config, "num_query_tokens", None)
        if token is None or count is None:
            return tokens
        return torch.cat([tokens.new_full((self.rows, count), token), tokens], dim=1)

    def _images(self) -> Tensor:
        vision = getattr(self.config, "vision_config", self.config)
        size = getattr(vision, "image_size", 64)  # convolutional networks take any
        height, width = (size, size) if isinstance(size, int) else size
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        return self._floats(self.rows, *frames, getattr(vision, "num_channels", 3), height, width)

    def _points(self) -> Tensor:
        return self._integers(self.config.vision_config.image_size, self.rows, 1, 2, 2).float()

    def _spectrogram(self) -> Tensor:
        frames = 2 * self.config.max_source_positions  # a convolution halves them
        return self._floats(self.rows, self.config.num_mel_bins, frames)

    def _waveform(self) -> Tensor:
        if not hasattr(self.config, "conv_stride"):
            return self._floats(self.rows, self.config.max_length, self.config.num_mel_bins)
        return self._floats(self.rows, _WAVEFORM_SAMPLES * (self.length + 1))

    def _classes(self) -> Tensor:
        count, problem = self.config.num_labels, self.config.problem_type
        if problem == "multi_label_classification":
            return self._integers(2, self.rows, count).float()
        if problem == "regression" or count == 1:
            return self._floats(self.rows, count).squeeze(1)
        return self._integers(count, self.rows)
