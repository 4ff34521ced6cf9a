"""The embedding, the head and the loss over a vocabulary that no number of ranks divides."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from meshwright.mesh import current_world
from meshwright.ops import loss
from meshwright.tensor_parallel.vocabulary import Vocabulary
from tests.models import VOCABULARY, stock_case, stock_model, text_batch
from tests.parity import Case, assert_same, check, start
from tests.tensor_parallel.cases import split_names


def never_gathering():
    return mock.patch.object(Vocabulary, "gather", side_effect=AssertionError("logits gathered"))


def criterion_case(criterion, family="llama"):
    def batch(generator):
        batch = text_batch(generator)
        return {"input_ids": batch["input_ids"], "targets": batch["input_ids"].roll(1, 1)}

    def plain_loss(model, batch):
        return criterion(model(batch["input_ids"]), batch), len(batch["targets"])

    return Case(lambda: stock_model(family), batch, plain_loss, criterion)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", ["gemma2", "granite", "bert"])  # a cap, a scale, a bias
def test_the_fused_loss_gathers_no_logits(family):
    with never_gathering():
        check(stock_case(family), tp=current_world().size)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.2}, {"ignore_index": 70, "reduction": "sum", "label_smoothing": 0.1}],
    ids=str,
)
def test_options_of_the_loss_over_several_blocks(options):
    def criterion(outputs, batch):
        return F.cross_entropy(outputs.logits.flatten(0, 1), batch["targets"].flatten(), **options)

    # 4 rows fit for a rank with 51 tokens, and 5 would for the rank with 50.
    small_blocks = mock.patch.dict(loss.BLOCK_LOGITS, cpu=250, cuda=250)
    with never_gathering(), small_blocks, mock.patch.object(loss, "CPU_SLICE_CLASSES", 16):
        check(criterion_case(criterion), tp=current_world().size)


@pytest.mark.ranks(3)
def test_any_other_use_sees_all_logits():
    def criterion(outputs, batch):
        assert outputs.logits.shape[-1] == VOCABULARY
        chosen = outputs.logits.log_softmax(-1).gather(-1, batch["targets"][..., None])
        return -chosen.mean() + outputs.logits.square().mean()

    check(criterion_case(criterion, "gemma2"), tp=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("key", ["input_ids", "labels"])
@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_an_id_outside_the_vocabulary_raises(key, token):
    engine = start(stock_model("llama"), tp=2)
    if engine.device.type != "cpu":
        pytest.skip("a failed assertion on a GPU ends the process")
    batch = {"input_ids": torch.tensor([[3, 4, 5]]), "labels": torch.tensor([[3, 4, 5]])}
    batch[key][0, 1] = token
    with pytest.raises(IndexError, match=f"{token} is outside the .*{VOCABULARY}"):
        engine(**batch)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("padding", [3, VOCABULARY - 1])
def test_the_padding_row_gets_no_gradient(padding):
    plain = stock_model("qwen3", pad_token_id=padding)
    engine = start(copy.deepcopy(plain), tp=2)
    ids = torch.tensor([[3, 54, VOCABULARY - 1, 49, 50, 51, 0, 7]])
    plain(input_ids=ids, labels=ids).loss.backward()
    engine.forward_backward([{"input_ids": ids, "labels": ids}])
    ours = engine.full_gradients()["model.embed_tokens.weight"]
    assert not ours[padding].any()
    assert_same({"table": ours}, {"table": plain.model.embed_tokens.weight.grad})


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stock_model("llama").model

    def forward(self, input_ids, labels, attention_mask=None):
        logits = F.linear(self.body(input_ids).last_hidden_state, self.body.embed_tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:tp=2 leaves")
def test_a_weight_that_the_model_reads_itself_stays_whole():
    divided = split_names(check(Case(OwnHead, text_batch), tp=2))
    assert "body.embed_tokens.weight" not in divided
    assert "body.layers.0.mlp.up_proj.weight" in divided
