"""Shrunken models of any transformers class, and a plain module with a policy of its own."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from meshwright import hf
from meshwright.policies import QKV, Policy, Region, mlp, register_policy
from meshwright.testing.parity import counted_loss, plain_call
from tests.models import VOCABULARY
from tests.parity import Case


def small_model(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return hf.shrunken(kind, kind.config_class(**settings), layers=2)


def small_case(name, **settings):
    """A model without a loss of its own gets a criterion."""
    example = small_model(name, **settings)

    def batch(generator):
        length = int(torch.randint(6, 14, (), generator=generator))
        return hf.example_batch(example, generator, length=length, labels=True)

    make = partial(small_model, name, **settings)
    if batch(torch.Generator()).keys() & {"labels", "start_positions"}:
        return Case(make, batch, counted_loss)
    return Case(make, batch, _plain_wave_loss, _wave_loss)


def _wave_loss(outputs, batch):
    output = outputs.get("pred_masks", outputs[0])
    return (output + 1).sin().mean(), 1


def _plain_wave_loss(model, batch):
    return _wave_loss(plain_call(model, batch), batch)


def split_names(engine):
    return {name for share in engine.shares.values() if share.split for name in share.names}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.heads = 5
        self.qkv, self.out = nn.Linear(20, 60), nn.Linear(20, 20)
        self.mlp = nn.Sequential(
            nn.Linear(20, 35), nn.PReLU(), nn.Dropout(dropout), nn.Linear(35, 20)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        heads = self.qkv(hidden).unflatten(-1, (3, self.heads, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.dropout(self.mlp(hidden))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 20, padding_idx=VOCABULARY - 2)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.head = nn.Linear(20, VOCABULARY)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.blocks(self.tokens(input_ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


ATTENTION = Region(
    at="blocks.*",
    heads="heads",
    columns={"qkv": QKV},
    rows=("out",),
    attributes={"heads": "heads"},
)
POLICY = Policy(regions=(ATTENTION, mlp("blocks.*.mlp", "0", "3")), vocabulary=("tokens", "head"))
register_policy(Decoder, POLICY)
