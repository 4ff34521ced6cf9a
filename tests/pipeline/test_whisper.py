"""Whisper's three heads under tensor and pipeline parallelism together."""

from functools import partial

import pytest
import torch
import transformers

from tests.parity import Case, assert_same, check, gradients_of, plain_backward, start

HEADS = ["WhisperModel", "WhisperForConditionalGeneration", "WhisperForAudioClassification"]
FRAMES, MELS, VOCABULARY = 24, 16, 203


def whisper(head):
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=MELS,
        d_model=256,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 96 for side in ("encoder", "decoder")},
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        max_source_positions=FRAMES // 2,
        use_weighted_layer_sum=True,
    )
    return getattr(transformers, head)(config).train()


def speech(head, generator):
    rows, length = (int(torch.randint(2, 6, (), generator=generator)) for _ in range(2))
    ids = torch.randint(2, VOCABULARY, (rows, length), generator=generator)
    text = {
        "WhisperModel": {"decoder_input_ids": ids},
        "WhisperForConditionalGeneration": {"labels": ids},
        "WhisperForAudioClassification": {"labels": ids[:, 0] % 2},
    }
    return {"input_features": torch.randn(rows, MELS, FRAMES, generator=generator), **text[head]}


def of_hidden_states(outputs, batch):
    return outputs.last_hidden_state.sub(1).pow(3).mean()


def plain_loss(model, batch):
    if "labels" in batch:
        return model(**batch).loss, batch["labels"].numel()
    return of_hidden_states(model(**batch), batch), len(batch["input_features"])


def case_of(head, microbatches=2):
    criterion = of_hidden_states if head == "WhisperModel" else None
    model, batch = partial(whisper, head), partial(speech, head)
    return Case(model, batch, plain_loss, criterion, count=lambda step, rank: microbatches)


def check_whisper(head, tp, pp, microbatches, fused):
    case, options = case_of(head, microbatches), {"tp": tp, "pp": pp, "fused": fused}
    engine = check(case, partial(torch.optim.Adam, lr=1e-3, eps=1e-3), steps=1, **options)

    plain, batches = case.build(), case.microbatches(1, engine.dp_rank)
    plain.load_state_dict(engine.full_state_dict())
    outputs = engine.eval_step(batches, return_outputs=True).outputs
    assert len(outputs) == microbatches * engine.stages.is_last_stage()
    for ours, batch in zip(outputs, batches, strict=False):
        theirs = plain(**batch, use_cache=False) if "Audio" not in head else plain(**batch)
        names = {"logits", "last_hidden_state", "encoder_last_hidden_state"} & theirs.keys()
        assert_same(*({name: each[name] for name in names} for each in (ours, theirs)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("tp", "pp", "microbatches", "fused"),
    [(2, 2, 2, True), (2, 2, 4, False), (1, 2, 4, True), (4, 1, 2, False), (1, 4, 4, True)],
)
def test_on_four_ranks(head, tp, pp, microbatches, fused):
    check_whisper(head, tp, pp, microbatches, fused)


@pytest.mark.ranks(8)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("microbatches", "fused"), [(2, False), (4, True)])
def test_with_data_parallelism_too(head, microbatches, fused):
    check_whisper(head, 2, 2, microbatches, fused)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("head", HEADS)
def test_in_fp16(head):
    case = case_of(head)
    plain, batches = case.build(), case.microbatches(0, 0)
    loss = plain_backward(plain, batches, plain_loss)
    options = {"tp": 2, "pp": 2, "precision": "fp16", "initial_scale": 256}
    engine = start(case.build(), criterion=case.criterion, **options)
    engine.forward_backward(batches)
    assert_same(engine.full_gradients(), gradients_of(plain), (5e-3, 5e-3))
    assert engine.step().loss == pytest.approx(loss, rel=5e-3)
