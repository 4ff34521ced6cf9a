"""Masks are the same on replicated activations and differ on divided ones, and are replayed."""

import copy

import pytest
import torch

import meshwright as mw
from meshwright.comm import gather_json
from meshwright.mesh import current_world
from tests.models import stock_model, text_batch
from tests.parity import (
    assert_identical_on_all_ranks,
    assert_replicas_identical,
    assert_same,
    start,
)
from tests.tensor_parallel.cases import Decoder

BATCH = text_batch(torch.Generator().manual_seed(1))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("fused", [True, False])
def test_which_masks_agree(fused):
    """The ranks' shares of the 35 features differ, and so do the numbers that they draw."""
    model = Decoder(dropout=0.5)
    masks = {"divided": [], "replicated": []}
    for block in model.blocks:
        for kind, layer in (("divided", block.mlp[2]), ("replicated", block.dropout)):
            layer.register_forward_hook(
                lambda _, args, out, kind=kind: masks[kind].append(
                    str(out.flatten()[:64].eq(0).tolist())
                )
            )
    engine = start(model, tp=2, fused=fused)
    engine.train_step([BATCH, BATCH])
    engine.train_step([BATCH])
    ranks = current_world().size
    everyone = gather_json(mw.ProcessGroupMesh(ranks).host_transport(0), masks)
    assert len({mask for each in everyone for mask in each["divided"]}) == 6 * ranks
    assert len({mask for each in everyone for mask in each["replicated"]}) == 6 * ranks // 2
    assert everyone[0]["replicated"] == everyone[1]["replicated"]
    assert_replicas_identical(engine)


@pytest.mark.ranks(2)
def test_the_common_stream_returns_after_an_error():
    model = Decoder(dropout=0.5)
    engine = start(model, tp=2)
    inputs = {name: each.to(engine.device) for name, each in BATCH.items()}
    fault = model.blocks[0].mlp[1].register_forward_hook(lambda *_: 1 / 0)
    with fault, pytest.raises(ZeroDivisionError):
        model(**inputs)
    draws = []
    model.tokens.register_forward_hook(lambda *_: draws.append(torch.rand(4)))
    model(**inputs)
    assert_identical_on_all_ranks(draws)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", ["gpt2", "t5", "llama"])
def test_recomputation_changes_nothing(family):
    """In Llama, recomputation stops before the last row has left its region."""
    rates = {
        "gpt2": {"attn_pdrop": 0.3, "resid_pdrop": 0.3},
        "t5": {"dropout_rate": 0.3},
        "llama": {"attention_dropout": 0.3},
    }
    model = stock_model(family, **rates[family])
    results, stages = [], current_world().size // 2
    for recompute in (False, True):
        engine = start(copy.deepcopy(model), tp=2, pp=stages, recompute=recompute)
        torch.manual_seed(5)
        engine.forward_backward([BATCH, BATCH])
        results.append(engine.full_gradients() | {"the next draw": torch.rand(4)})
    assert_same(*results)
