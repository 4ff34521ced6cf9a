"""Opens a run's model and data on all ranks, or refuses them on all."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from meshwright.checkpoint.together import together
from meshwright.comm import Transport
from meshwright.data import RowStream, read_documents, tokenize
from meshwright.errors import UnsupportedError
from meshwright.train import pretrained
from meshwright.train.settings import TrainSettings


@dataclass(frozen=True)
class Inputs:
    model: PreTrainedModel  # lazy
    tokenizer: PreTrainedTokenizerBase | None  # on rank 0
    stream: RowStream
    tokens: int
    digests: dict[str, str]


def open_inputs(settings: TrainSettings, host: Transport) -> Inputs:
    """Only rank 0 reads the data."""
    ids, tokenizer, models = np.empty(0, dtype=np.int32), None, []

    def read_data() -> tuple[int, str]:
        nonlocal ids, tokenizer
        if host.rank == 0:
            config = pretrained.load_config(settings.model, settings.seq_len)
            tokenizer = pretrained.load_tokenizer(settings.model)
            ids = _read_ids(settings, config, tokenizer)
        return len(ids), hashlib.sha256(ids.data).hexdigest()

    def open_model() -> str:
        models.append(pretrained.load_model(settings.model))
        return pretrained.digest(settings.model, models[0]) if host.rank == 0 else ""

    count, data_digest = together(host, "Could not read the data", read_data)[0]
    if host.rank != 0:
        ids = np.empty(count, dtype=np.int32)
    host.broadcast(torch.from_numpy(ids), 0)
    stream = RowStream(ids, seq_len=settings.seq_len, seed=settings.seed)
    model_digest = together(host, "Could not open the model", open_model)[0]
    return Inputs(models[0], tokenizer, stream, count, {"model": model_digest, "data": data_digest})


def _read_ids(
    settings: TrainSettings, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> NDArray[np.int32]:
    ids = tokenize(read_documents(settings.data), tokenizer)
    vocabulary = config.get_text_config().vocab_size
    if (largest := ids.max(initial=0)) >= vocabulary:
        raise UnsupportedError(
            f"The tokenizer of '{settings.model}' gives the id {largest}, but the model has only "
            f"{vocabulary} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )
    return ids
