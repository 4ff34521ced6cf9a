"""Users' own modules in a pipeline: what works without a word about them, and what is refused."""

import copy
import random
from collections import UserDict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.comm import gather_json
from meshwright.mesh import current_world
from tests.models import CLASSIFIER, Classifier, resnet18, stock_case, stock_model
from tests.parity import Case, assert_same, check, gradients_of, plain_backward, start

WIDTH = 12


def points(generator, key="x", shape=(WIDTH,)):
    rows = int(torch.randint(2, 7, (), generator=generator))
    inputs = torch.randn(rows, *shape, generator=generator)
    return {key: inputs, "labels": torch.randint(5, (rows,), generator=generator)}


def classify(outputs, batch):
    return F.cross_entropy(getattr(outputs, "scores", outputs), batch["labels"])


def case_of(model, key="x", shape=(WIDTH,)):
    def plain_loss(plain, batch):
        return classify(plain(batch[key]), batch), len(batch[key])

    return Case(model, partial(points, key=key, shape=shape), plain_loss, classify)


def linears(count):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


def sequential():
    hidden = [each for layer in linears(7) for each in (layer, nn.ReLU(inplace=True))]
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(WIDTH, 5))


class Backwards(nn.Module):
    """Registers its layers in the other order, and reads parameters outside any layer."""

    def __init__(self):
        super().__init__()
        self.gain, self.layers = nn.Parameter(torch.ones(WIDTH)), linears(4)

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x * self.gain).tanh()
        return F.linear(x, self.layers[-1].weight[:5])


class InPlace(nn.Module):
    """Has long skip connections, and changes its layers' outputs in place."""

    def __init__(self):
        super().__init__()
        self.layers = linears(4)

    def forward(self, x):
        skipped = []
        for layer in self.layers:
            x = layer(x)
            x += 1
            skipped.append(x.mul_(0.5))
        return sum(skipped)[:, :5]


class Stashing(nn.Linear):
    def forward(self, x, notes):
        self.penalty = x.square().mean()
        notes[len(notes)] = super().forward(x).sin()
        return {"hidden": notes[0] + notes[len(notes) - 1], "rows": len(x), "notes": None}


@dataclass
class Scores:
    scores: torch.Tensor


class SideChannels(nn.Module):
    """Its layers leave tensors in a dict and in attributes, and it returns a class of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Stashing(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        notes = {}
        for layer in self.layers:
            result = layer(x, notes)
            x = result["hidden"] / result["rows"]
        return Scores(x[:, :5] * sum(layer.penalty for layer in self.layers))


class Steered(nn.Module):
    """Its glue indexes by the values of an early layer."""

    def __init__(self):
        super().__init__()
        self.layers = linears(4)

    def forward(self, x):
        order = self.layers[0](x).sum(0).argsort()
        for layer in self.layers[1:]:
            x = layer(x)[:, order]
        return x[:, :5]


class Careless(InPlace):
    """Changes its input, writes through a layer that returns its argument, relies on strides."""

    def __init__(self):
        super().__init__()
        self.same = nn.Sequential(nn.Identity(), nn.Identity())

    def forward(self, x):
        x /= 2
        for layer in self.layers:
            x = self.same(layer(x).t()).relu_().t().view(-1).view(-1, WIDTH)
        return x[:, :5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_careless_model(schedule):
    plain, case = Careless(), case_of(Careless)
    engine = start(copy.deepcopy(plain), pp=2, schedule=schedule, criterion=classify)
    plain_backward(plain, case.microbatches(0, 0), case.plain_loss)
    engine.forward_backward(case.microbatches(0, 0))
    assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(2)
def test_glue_draws_the_same_numbers_in_every_chunk_from_any_generator():
    class Drawing(InPlace):
        def forward(self, x):
            drawn.append((float(torch.rand(())), np.random.rand(), random.random()))
            return super().forward(x)

    drawn, batches = [], case_of(InPlace).microbatches(0, 0)[:1]
    engine = start(Drawing(), pp=2, schedule="interleaved", criterion=classify)
    engine.train_step(batches), drawn.clear(), engine.train_step(batches)
    assert gather_json(engine.mesh.host_transport(0), drawn) == [[list(drawn[0])] * 2] * 2


@pytest.mark.ranks(2)
def test_torchs_encoder_evaluates_with_padding_in_inference_mode():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True)
    plain, padding = nn.TransformerEncoder(layer, 4), torch.arange(5) >= torch.tensor([[5], [3]])
    batch = {"src": torch.randn(2, 5, WIDTH), "src_key_padding_mask": padding}
    engine = start(copy.deepcopy(plain), pp=2, criterion=lambda outputs, _: outputs[:, 0, 0].sum())
    with torch.inference_mode():
        loss = engine.eval_step([batch]).loss
    assert loss == pytest.approx(plain(**batch)[:, 0, 0].sum().item(), rel=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
def test_what_a_hook_kept_from_a_dry_run_never_passes_for_a_value(frozen):
    model, kept = InPlace(), {}
    model.layers[0].requires_grad_(not frozen)
    model.layers[0].register_forward_hook(lambda _, args, output: kept.update(early=output * 1))
    engine = start(model, pp=2, criterion=lambda outputs, _: (outputs * kept["early"].sum()).sum())
    with suppress(mw.UnsupportedError):
        assert engine.train_step(case_of(InPlace).microbatches(0, 0)).skipped


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_plain_sequential(schedule):
    check(case_of(sequential, "input"), pp=current_world().size, schedule=schedule)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("model", [Backwards, InPlace, SideChannels, Steered])
def test_unusual_flows(model):
    check(case_of(model), pp=current_world().size)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("reentrant", [None, False])
def test_layers_that_are_repeated_rare_unused_or_frozen(reentrant):
    case = replace(CLASSIFIER, model=partial(Classifier, reentrant))
    check(case, pp=2, zero=2, clip_grad_norm=0.01, steps=4)


@pytest.mark.ranks(2)
def test_batch_norms_statistics_come_from_the_stage_that_runs_them():
    case = case_of(partial(resnet18, 4), "input", (3, 40, 40))
    plain, batches = case.build(), case.microbatches(0, 0)
    engine = start(copy.deepcopy(plain), pp=2, criterion=classify)
    assert_same(engine.full_state_dict(), plain.state_dict(), (0, 0))
    engine.forward_backward(batches)
    for batch in batches:
        plain(batch["input"])
    assert_same(engine.full_state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_the_criterion_sees_each_micro_batch_once_and_nothing_else():
    seen, batches = [], case_of(InPlace).microbatches(0, 0)
    engine = start(InPlace(), pp=2, criterion=lambda *given: seen.append(1) or classify(*given))
    engine.train_step(batches)
    assert len(seen) == len(batches) * engine.stages.is_last_stage()


@pytest.mark.ranks(2)
def test_a_cut_made_without_any_input_is_checked_against_the_first():
    batches = case_of(Backwards).microbatches(0, 0)
    engine = start(Backwards(), pp=2, criterion=classify)
    engine.load_state_dict(Backwards().state_dict())
    with pytest.raises(mw.UnsupportedError, match="example_batch"):
        engine.train_step(batches)
    engine = start(Backwards(), pp=2, criterion=classify, example_batch=batches[0])
    engine.load_state_dict(Backwards().state_dict())
    assert not engine.train_step(batches).skipped


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize("key", ["input_ids", "labels"])
def test_an_error_on_one_stage_is_raised_on_all_and_the_step_can_be_retried(schedule, key):
    model, batches = stock_model("gpt2"), stock_case("gpt2").microbatches(0, 0)
    engine, fresh = (start(copy.deepcopy(model), pp=2, schedule=schedule) for _ in range(2))
    bad = batches[0] | {key: batches[0][key].clamp(min=0) + 1000}
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|outside the 101"):
        engine.train_step(batches if engine.dp_rank else [*batches, bad, *batches])
    assert engine.train_step(batches).grad_norm == fresh.train_step(batches).grad_norm


class Moody(InPlace):
    def forward(self, x):
        for layer in self.layers[:: 1 if x[0, 0] > 0 else 2]:
            x = layer(x)
        return x[:, :5]


class Checkpointed(InPlace):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        run = nn.Sequential(*self.layers[1:])
        return checkpoint(run, self.layers[0](x), use_reentrant=self.reentrant)[:, :5]


class Rescaling(InPlace):
    def forward(self, x):
        with torch.no_grad():
            self.layers[0].weight.mul_(2)
        return super().forward(x)


class Counting(InPlace):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Moody, r"same path .* in place of layers\.1"),
        (partial(Checkpointed, True), "recompute=True"),
        (partial(Checkpointed, False), "recompute=True"),
        (Rescaling, r"rewrites layers\.0\.weight"),
        (Counting, "changes calls between"),
        (partial(nn.Linear, WIDTH, 5), "needs 2 chunks"),
    ],
)
def test_what_cannot_be_cut_is_refused_and_no_weight_changes(model, reason):
    plain, key = model(), "input" if "chunks" in reason else "x"
    engine = start(copy.deepcopy(plain), pp=2, criterion=classify)
    labels = torch.zeros(2, dtype=torch.int64)
    with pytest.raises(mw.UnsupportedError, match=reason):
        engine.train_step(
            [{key: sign * torch.ones(2, WIDTH), "labels": labels} for sign in (1, -1)]
        )
    assert_same(engine.full_state_dict(), plain.state_dict(), (0, 0))


@pytest.mark.ranks(2)
def test_misuse_is_named():
    with pytest.raises(mw.UnsupportedError, match="layerdrop"):
        start(stock_model("opt", layerdrop=0.1), pp=2)
    with pytest.raises(mw.UnsupportedError, match="multiple of 4 ranks"):
        start(stock_model("opt"), pp=4)

    model, batches = stock_model("gpt2"), stock_case("gpt2").microbatches(0, 0)
    penalised = model.transformer.wpe.weight
    engine = start(model, pp=2, criterion=lambda outputs, _: outputs.loss + penalised.sum())
    for call in (engine, engine.model):
        with pytest.raises(mw.UnsupportedError, match="train_step"):
            call(**batches[0])
    with pytest.raises(mw.UnsupportedError, match=r"reads transformer\.wpe\.weight"):
        engine.train_step(batches)
    changed = UserDict({key: each + engine.stages.stage for key, each in batches[0].items()})
    for differing in ([changed], batches[:: 1 - 2 * engine.stages.stage]):
        with pytest.raises(mw.UnsupportedError, match="different inputs"):
            engine.train_step(differing)
