"""ZeRO-3 takes the steps of one plain process, whatever the ranks read and in whatever order."""

import copy
import pickle
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.mesh import current_world
from meshwright.sharding.chunk import ShardedChunk
from meshwright.sharding.layout import CAPACITY_BOUNDS, join_units
from tests.models import (
    CLASSIFIER,
    FAMILIES,
    Classifier,
    checkpointing_mixtral,
    classifier_batch,
    stock_case,
    stock_model,
)
from tests.parity import Case, assert_same, check, gradients_of, plain_backward, start

BOTH = ("native", "gloo")  # over gloo, gathers overlap and are prefetched


def test_small_neighbours_are_joined_up_to_the_second_largest_unit():
    unit = CAPACITY_BOUNDS[0]
    sizes = [9 * unit, 2 * unit, 4 * unit, unit, unit, 2 * unit, 1]
    assert join_units(sizes) == [0, 1, 2, 3, 3, 3, 4]
    assert join_units([5, 6, 7]) == [0, 0, 0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    check(stock_case(family), zero=3, clip_grad_norm=0.1)


@pytest.mark.ranks(2, backends=BOTH)
@pytest.mark.parametrize(
    "options",
    [{"recompute": True}, {"fused": False}, {"compile": True, "recompute": True}],
    ids=str,
)
def test_options(options):
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        check(replace(stock_case("llama"), count=lambda step, rank: 1), zero=3, steps=1, **options)


@pytest.mark.ranks(2)
def test_transformers_own_checkpointing():
    check(replace(stock_case("mixtral"), model=checkpointing_mixtral), zero=3)


@pytest.mark.ranks(3, backends=BOTH)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_that_are_repeated_rare_unused_or_frozen(reentrant):
    case = replace(CLASSIFIER, model=partial(Classifier, reentrant))
    check(case, zero=3, clip_grad_norm=0.01, steps=4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "layout",
    [
        {"zero_group_size": 2},
        {"tp": 2},
        {"pp": 2},
        {"pp": 2, "schedule": "interleaved", "placement": "auto"},
        {"pp": 2, "schedule": "zero-bubble", "placement": "cpu", "recompute": True},
    ],
    ids=str,
)
def test_with_other_parallelism(layout):
    check(stock_case("llama", num_hidden_layers=3), zero=3, clip_grad_norm=0.1, steps=3, **layout)


@pytest.mark.ranks(8)
def test_with_all_other_parallelism():
    check(stock_case("llama"), zero=3, tp=2, pp=2, placement="cpu", clip_grad_norm=0.1)


class Wandering(nn.Module):
    """The data decides which layers run, in which order, and how often the head does. Some
    parameters are read where no layer is called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        self.recurrent, self.head = nn.LSTM(7, 7), nn.Linear(7, 5)

    def forward(self, x, labels, rare):
        for index in x[0].argsort()[: len(x)].tolist():
            x = self.layers[index](x).tanh() if index < 4 else x @ self.layers[index - 4].weight.T
        x = self.recurrent(x)[0] if rare else x
        logits = sum(self.head(x * number) for number in range(1, 2 + len(x) % 3))
        return F.cross_entropy(logits, labels)


@pytest.mark.ranks(2, 4, backends=BOTH)
def test_ranks_that_take_different_paths_and_call_a_layer_unequally_often():
    check(Case(Wandering, classifier_batch), zero=3, steps=4)


@pytest.mark.ranks(2)
def test_a_loop_of_ones_own_with_a_frozen_teacher_and_a_penalty_on_the_weights():
    """One rank has no data, and waits in the student while the other still runs the teacher."""
    student, teacher, x = Classifier(), Classifier(), torch.randn(4, 7)
    engine = start(copy.deepcopy(student), zero=3)
    frozen = start(copy.deepcopy(teacher), None, zero=3)

    def loss(learner, model, other):
        penalty = sum(each.square().sum() for each in model.parameters())
        return F.mse_loss(learner(x), other(x).to(x.device)).cpu() + penalty.cpu() / 100

    (loss(student, student, teacher.requires_grad_(False)) / 2).backward()
    if engine.dp_rank == 0:
        x = x.to(engine.device)
        engine.backward(loss(engine, engine.model, frozen))
    assert_same(engine.full_gradients(), gradients_of(student))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("placement", ["device", "cpu"])
def test_the_model_can_be_read_changed_and_copied_between_steps(precision, placement):
    engine = start(Classifier(), zero=3, precision=precision, placement=placement)
    model, batches = engine.model, CLASSIFIER.microbatches(0, 0)
    engine.train_step(batches)
    expected, views = (
        engine.full_state_dict(),
        [each.data[:] for each in model.layers[0].parameters()],
    )
    with torch.no_grad():
        views += [each[:] for each in model.layers[1].parameters()]
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        found = copied.state_dict()
        assert_same(found, {name: expected[name].to(found[name].dtype) for name in found}, (0, 0))

    with torch.no_grad():
        model.out.weight.fill_(2)
    model.rare.bias.data.fill_(1)
    model.frozen.weight.data.zero_()
    with torch.no_grad():
        torch._foreach_zero_(views)
    for name, value in expected.items():
        edits = {"out.weight": 2, "rare.bias": 1, "frozen.weight": 0}
        if name in edits or name.startswith("layers"):
            value.fill_(edits.get(name, 0))
    assert_same(engine.full_state_dict(), expected, (0, 0))
    with pytest.raises(mw.UnsupportedError, match="before initialize"):
        model.double()


@pytest.mark.ranks(2)
def test_autograd_grad_through_recomputed_blocks():
    plain, x = Classifier(), torch.randn(3, 7)
    engine = start(copy.deepcopy(plain), zero=3, recompute=True)
    ours = torch.autograd.grad(engine(x).sum(), [*engine.model.layers.parameters()])
    theirs = torch.autograd.grad(plain(x).sum(), [*plain.layers.parameters()])
    assert_same(dict(enumerate(ours)), dict(enumerate(theirs)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, mw.HybridAdam])
def test_step_hooks_see_the_weights_before_and_after_and_disturb_nothing(
    zero, precision, optimizer
):
    model, batches, seen = Classifier(), CLASSIFIER.microbatches(0, 0), []
    options = {"zero": zero, "precision": precision}
    engine, unhooked = (start(copy.deepcopy(model), optimizer, **options) for _ in range(2))
    weight = engine.model.out.weight
    engine.optimizer.register_step_pre_hook(lambda *_: seen.append(weight.detach().clone()))
    engine.optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))
    engine.train_step(batches), unhooked.train_step(batches)
    after = engine.full_state_dict()
    assert_same(after, unhooked.full_state_dict(), (0, 0))
    for found, expected in zip(seen, (model.out.weight, after["out.weight"]), strict=True):
        assert torch.equal(found.cpu(), expected.to(found.dtype))


@pytest.mark.ranks(2)
def test_generation_may_end_at_different_times():
    plain, prompt = stock_model("llama").eval(), torch.tensor([[5, 6, 7]])
    engine = start(copy.deepcopy(plain), None, zero=3)
    options = {"min_new_tokens": 2 + 4 * engine.dp_rank, "max_new_tokens": 2 + 4 * engine.dp_rank}
    tokens = engine.model.generate(prompt.to(engine.device), synced_gpus=False, **options)
    engine.eval_step([])
    assert torch.equal(tokens.cpu(), plain.generate(prompt, synced_gpus=False, **options))


@pytest.mark.ranks(2)
def test_autograds_own_checks_still_hold():
    engine, x = start(Classifier(), zero=3), torch.randn(3, 7)
    hook = engine.model.layers[0].register_forward_hook(lambda _, args, output: output.add_(1))
    with pytest.raises(RuntimeError, match="inplace"):
        engine.backward(engine(x).sum())
    hook.remove()
    engine.zero_grad()
    edited = engine(x).sum()
    with torch.no_grad():
        engine.model.out.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        engine.backward(edited)
    engine.zero_grad()
    stale = engine(x).sum()
    engine.train_step(CLASSIFIER.microbatches(0, 0))
    with pytest.raises(RuntimeError, match="inplace"):
        engine.backward(stale)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "autocast": True},
        {"precision": "bf16", "master_weights": False},
        {"precision": "fp16", "initial_scale": 2**20},
    ],
    ids=str,
)
def test_halves_take_the_steps_that_they_take_under_zero_2(options):
    model, case, results = stock_model("gpt2"), stock_case("gpt2"), []
    for layout in ({"zero": 2}, {"zero": 3}, {"zero": 3, "placement": "cpu"}):
        engine = start(copy.deepcopy(model), mw.HybridAdam, **options, **layout)
        for _ in range(6):
            engine.train_step(case.microbatches(0, 0)[engine.dp_rank :])
        results.append(engine.full_state_dict())
    assert not torch.equal(results[0]["lm_head.weight"].float(), model.lm_head.weight)
    assert_same(results[1], results[0], (0, 0))
    assert_same(results[2], results[0], (0, 0))


@pytest.mark.ranks(2, backends=BOTH)
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("recompute", [False, True])
def test_at_most_two_units_are_gathered_and_each_once_a_pass(family, recompute):
    engine = start(stock_model(family, num_hidden_layers=6), zero=3, recompute=recompute)
    gather, wholes, alive = ShardedChunk.gather, [], []

    def watched(chunk):
        engine.mesh.transport((1, 2)).lane().wait()
        whole, fill = gather(chunk)
        wholes.append(weakref.ref(whole.untyped_storage()))
        alive.append(sum(each() is not None for each in wholes))
        return whole, fill

    batches = stock_case(family).microbatches(0, 0)[:1]
    engine.train_step(batches)
    with mock.patch.object(ShardedChunk, "gather", watched):
        engine.train_step(batches)
    assert max(alive) == 2
    assert len(wholes) <= 2 * len(engine._parts.parameters.chunks) + 2
    assert all(each() is None for each in wholes)


@pytest.mark.ranks(2, backends=("gloo",))
def test_the_next_block_is_on_its_way_before_it_is_called():
    engine = start(nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), None, zero=3)
    gather, events = ShardedChunk.gather, []
    engine(torch.ones(2, 8)), engine.eval_step([]), engine.full_state_dict()
    for number, layer in enumerate(engine.model):
        layer.register_forward_hook(lambda *_, number=number: events.append(f"ran {number}"))

    def watched(chunk):
        events.append(f"gather {chunk.kind.unit}")
        return gather(chunk)

    with mock.patch.object(ShardedChunk, "gather", watched):
        engine(torch.ones(2, 8))
    assert events[:5] == ["gather 0", "gather 1", "ran 0", "gather 2", "ran 1"]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2, "pp": 2}, {"zero": 3, "pp": 2}], ids=str)
def test_a_lazy_model_starts_alike_on_every_layout_and_keeps_its_tie_and_buffers(layout):
    def lazy(seed):
        torch.manual_seed(seed)
        with mw.lazy_init():
            return stock_model("llama", num_hidden_layers=4)

    plain, batches = mw.materialise(lazy(0)), stock_case("llama").microbatches(0, 0)
    engine = start(lazy(current_world().rank), **layout)
    state = engine.full_state_dict()
    assert_same(state, plain.state_dict(), (0, 0))
    first, third = (state[f"model.layers.{number}.mlp.up_proj.weight"] for number in (0, 2))
    assert not torch.equal(first, third)
    plain_backward(plain, batches)
    engine.forward_backward(batches)
    assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2, "pp": 2}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_from_pretrained_to_save_pretrained(layout, family, tmp_path):
    plain, batches = stock_model(family), stock_case(family).microbatches(0, 0)
    start(copy.deepcopy(plain)).save_pretrained(tmp_path / "before")
    engine = start(mw.from_pretrained(type(plain), tmp_path / "before").train(), **layout)
    assert_same(engine.full_state_dict(), plain.state_dict(), (0, 0))
    assert engine.train_step(batches).loss == pytest.approx(plain_backward(plain, batches))
    engine.save_pretrained(tmp_path / "after")
    loaded = type(plain).from_pretrained(tmp_path / "after")
    assert_same(loaded.state_dict(), engine.full_state_dict(), (0, 0))
