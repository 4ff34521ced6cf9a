"""Mixed precision: every mode trains, scales, clips and skips as it should."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.mesh import current_world
from tests.models import CLASSIFIER, Classifier, ThreeLinears, resnet18, stock_case, stock_model
from tests.parity import (
    assert_identical_on_all_ranks,
    assert_same,
    check,
    gradients_of,
    plain_backward,
    start,
)

MODES = {
    "fp32": {"precision": "fp32"},
    **{
        f"{half} {name}": {"precision": half, **options}
        for half in ("bf16", "fp16")
        for name, options in {
            "autocast": {"autocast": True},
            "masters": {},
            "no masters": {"master_weights": False},
        }.items()
    },
}
HALF_MODES = [name for name in MODES if name != "fp32"]
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Of the tensor's largest value and of the model's: some eight roundings of the half type.
TOLERANCE = {"fp32": (1e-5, 1e-6), "bf16": (2**-5, 2**-7), "fp16": (2**-8, 2**-10)}


def settings(mode):
    scale = {"initial_scale": 256} if mode.startswith("fp16") else {}
    return MODES[mode] | scale


def cosine(ours, plain):
    flat = (torch.cat([each[name].flatten().double() for name in plain]) for each in (ours, plain))
    return float(F.cosine_similarity(*flat, dim=0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("build", "shape"),
    [(resnet18, (8, 3, 16, 16)), (ThreeLinears, (8, 5))],
    ids=["resnet", "twice"],
)
def test_a_loop_with_adam_a_criterion_and_clipping(mode, build, shape):
    """The gradient that Adam sees is the plain one, unscaled first and then clipped to 1."""
    precision, plain = MODES[mode]["precision"], build()
    engine = start(
        copy.deepcopy(plain),
        partial(torch.optim.Adam, lr=1e-3),
        criterion=nn.CrossEntropyLoss(),
        clip_grad_norm=1.0,
        **settings(mode),
    )
    inputs, labels = 20 * torch.randn(2, *shape), torch.randint(10, (2, 8))
    sum(map(F.cross_entropy, map(plain, inputs), labels)).div(2).backward()
    norm = torch.nn.utils.get_total_norm(gradients_of(plain).values())
    assert norm > 1

    results = []
    for step in range(3):
        engine.zero_grad()
        output = engine(inputs[engine.dp_rank])
        assert output.dtype == TYPES[precision]
        engine.backward(engine.criterion(output, labels[engine.dp_rank].to(engine.device)))
        if step == 0:
            # Rounding flips some of ResNet's ReLUs, so in halves only the direction is compared.
            least = {"fp32": 0.9999, "fp16": 0.97, "bf16": 0.8}[precision]
            assert cosine(engine.full_gradients(), gradients_of(plain)) > least
        results.append(engine.step())
        if step == 0:
            seen = sum(
                each["exp_avg"].double().square().sum() for each in engine.optimizer.state.values()
            )
            engine.mesh.transport((1, 2)).all_reduce(seen)
            spacing = 2**-7 if "no masters" in mode else 1e-5  # there Adam's state is bf16
            assert math.sqrt(seen) == pytest.approx(0.1, rel=spacing)
    assert results[0].grad_norm == pytest.approx(float(norm), rel=1e-3 if mode == "fp32" else 0.1)
    assert not any(result.skipped for result in results)
    assert results[-1].loss < results[0].loss
    assert_identical_on_all_ranks([*engine.model.parameters(), *engine.model.buffers()])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", HALF_MODES)
@pytest.mark.parametrize(("family", "zero"), [("gpt2", 2), ("llama", 1), ("qwen3", 0), ("t5", 1)])
def test_halves_stay_within_rounding_of_one_fp32_process(mode, family, zero):
    changes = {"feed_forward_proj": "gated-gelu"} if family == "t5" else {}
    optimizer, tolerance = partial(torch.optim.SGD, lr=0.05), TOLERANCE[MODES[mode]["precision"]]
    options = {"zero": zero, "clip_grad_norm": 0.1, **settings(mode)}
    engine = check(stock_case(family, **changes), optimizer, tolerance=tolerance, **options)
    half = TYPES[MODES[mode]["precision"]]
    embedding = engine.model.get_input_embeddings().weight
    assert embedding.dtype == (torch.float32 if "autocast" in mode else half)
    saved = next(iter(engine.full_state_dict().values()))
    assert saved.dtype == (half if "no masters" in mode else torch.float32)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["bf16 masters", "bf16 no masters", "fp16 no masters"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop], ids=["fused", "other"])
@pytest.mark.parametrize("zero", [0, 1])
def test_updates_below_the_spacing_of_halves_add_up(mode, kind, zero):
    moved = []
    for options in ({}, settings(mode)):
        model = nn.Linear(20001, 1, bias=False)
        nn.init.constant_(model.weight, 1.5)
        engine = start(model, partial(kind, lr=1e-4), zero=zero, **options)
        for _ in range(10):
            engine.backward(engine(torch.full((1, 20001), 0.01)).sum())
            engine.step()
        moved.append(1.5 - float(engine.full_state_dict()["weight"].double().mean()))
        assert_identical_on_all_ranks(model.parameters())
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


@pytest.mark.ranks(2, backends=("native", "gloo"))
@pytest.mark.parametrize("zero", [0, 1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", [mw.HybridAdam, torch.optim.RMSprop], ids=["fused", "other"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(zero, precision, kind):
    model = Classifier()
    optimizer = kind(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    engine = start(model, optimizer, lr_scheduler=scheduler, zero=zero, precision=precision)
    batch = CLASSIFIER.batch(torch.Generator().manual_seed(1))
    bad = batch | {"x": batch["x"] * (torch.inf if engine.dp_rank == 1 else 1)}
    before, scales = engine.full_state_dict(), []
    for _ in range(6):
        assert engine.train_step([bad]).skipped
        scales.append(engine.loss_scale)
    assert scales == ([2.0 ** (16 - n) for n in range(6)] if precision == "fp16" else [1.0] * 6)
    assert_same(engine.full_state_dict(), before, (0, 0))
    assert scheduler.last_epoch == 0

    assert not engine.train_step([batch]).skipped
    assert scheduler.last_epoch == 1
    assert all(state["step"] == 1 for state in optimizer.state.values())
    assert all(each.isfinite().all() for each in engine.full_state_dict().values())


@pytest.mark.ranks(2)
def test_large_and_unequal_weights_do_not_overflow_fp16():
    def weighted(outputs, batch):
        return F.cross_entropy(outputs, batch["y"]), 1e6 * len(outputs) ** 3

    def batch(generator):
        drawn = CLASSIFIER.batch(generator)
        return {"x": drawn["x"], "y": drawn["labels"]}

    case = replace(
        CLASSIFIER,
        batch=batch,
        criterion=weighted,
        plain_loss=lambda model, batch: weighted(model(batch["x"]), batch),
    )
    check(case, tolerance=TOLERANCE["fp16"], precision="fp16", initial_scale=1024)


@pytest.mark.ranks(1)
def test_a_step_without_targets_is_skipped_and_is_no_overflow():
    engine = start(stock_model("llama"), precision="fp16")
    batch = {"input_ids": torch.ones(1, 5).long(), "labels": torch.full((1, 5), -100)}
    for batches in ([batch], [], [batch]):
        result = engine.train_step(batches)
        assert result.skipped
        assert math.isnan(result.loss)
    assert engine.loss_scale == 2**16


@pytest.mark.ranks(2)
def test_rotary_frequencies_keep_their_type_at_far_positions():
    plain = stock_model("llama", max_position_embeddings=8192)
    engine = start(copy.deepcopy(plain), precision="bf16")
    ids = torch.randint(3, 99, (2, 16))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch["position_ids"] = torch.arange(16)[None] * 500
    assert engine.model.model.rotary_emb.inv_freq.dtype == torch.float32
    exact = plain(**batch).logits
    error = (engine(**batch).logits.cpu() - exact).abs().max()
    assert error < 0.03 * exact.abs().max()
    assert (plain.bfloat16()(**batch).logits - exact).abs().max() > 3 * error


@pytest.mark.ranks(1)
@pytest.mark.parametrize("fused", [True, False])
def test_an_fp32_buffer_may_flow_into_half_layers(fused):
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Buffer(torch.linspace(0, 1, 4))
            self.layers = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2))

        def forward(self, x):
            return self.layers(x + self.positions)

    plain, inputs = Positioned(), torch.randn(3, 4)
    engine = start(copy.deepcopy(plain), precision="bf16", fused=fused)
    assert_same(
        {"out": engine(inputs).detach()}, {"out": plain(inputs).detach()}, TOLERANCE["bf16"]
    )


@pytest.mark.ranks(2)
def test_frozen_weights_lose_no_digits():
    plain = Classifier()
    engine = start(copy.deepcopy(plain), precision="bf16")
    engine.train_step(CLASSIFIER.microbatches(0, 0))
    assert engine.model.frozen.weight.dtype == torch.bfloat16
    assert torch.equal(engine.full_state_dict()["frozen.weight"], plain.frozen.weight)


@pytest.mark.ranks(2)
def test_fp8_runs_the_blocks_linears():
    from meshwright.ops.fp8 import fp8_supported

    if not fp8_supported(current_world().device):
        pytest.skip("this device has no fp8 products")
    case, gradients = stock_case("llama"), {}
    plain, batches = case.model(), case.microbatches(0, 0)
    for precision in ("bf16", "fp8"):
        engine = start(copy.deepcopy(plain), precision=precision)
        engine.forward_backward(batches)
        gradients[precision] = engine.full_gradients()
    plain_backward(plain, batches)
    assert 0.97 < cosine(gradients["fp8"], gradients_of(plain)) < 0.999
    assert cosine(gradients["bf16"], gradients_of(plain)) > 0.999
