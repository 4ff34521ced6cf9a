"""Every layout, optimizer and family takes the steps of one plain process."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright.engine.forward import silence_gradients
from meshwright.mesh import current_world
from tests.models import CLASSIFIER, FAMILIES, Classifier, stock_case
from tests.optim.references import Lamb
from tests.parity import Case, assert_same, check, gradients_of, sgd, start

BOTH = ("native", "gloo")
STAGES = pytest.mark.parametrize("zero", [0, 1, 2])


@pytest.mark.ranks(1, 2, 3, 4, backends=BOTH)
@STAGES
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_stock_models(zero, family):
    """Tied heads, unequal shapes, label counts and numbers of micro-batches, and clipping."""
    check(stock_case(family), zero=zero, clip_grad_norm=0.1, steps=3)


@pytest.mark.ranks(1, 2, 3, 4, backends=BOTH)
@STAGES
def test_rare_unused_and_frozen_parameters(zero):
    engine = check(CLASSIFIER, zero=zero, clip_grad_norm=0.01, steps=4)
    assert not engine.optimizer.state.get(engine.model.never.weight)


@pytest.mark.ranks(4, 8, backends=BOTH)
@pytest.mark.parametrize(("zero", "group"), [(1, 1), (1, 2), (2, 2), (2, 4)])
def test_hybrid_sharding(zero, group):
    engine = check(CLASSIFIER, zero=zero, zero_group_size=group, clip_grad_norm=0.01, steps=3)
    assert engine.mesh.shape == (1, engine.dp_size // group, group, 1)


@pytest.mark.ranks(8)
@STAGES
def test_more_ranks_than_cores(zero):
    check(stock_case("llama"), zero=zero, clip_grad_norm=0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"fused": False}, {"recompute": True}], ids=str)
def test_families(family, options):
    check(stock_case(family), zero=2, **options)


@pytest.mark.ranks(2, 4, backends=BOTH)
@pytest.mark.parametrize(("zero", "group"), [(0, None), (1, None), (2, None), (1, 2), (2, 2)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_called_twice_under_the_users_checkpointing(zero, group, reentrant):
    case = replace(CLASSIFIER, model=partial(Classifier, reentrant))
    check(case, zero=zero, zero_group_size=group, steps=3)


ELEMENTWISE = {
    "Adadelta": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"eps": 1e-2, "weight_decay": 0.1},
    "AdamW": {"eps": 1e-2},
    "AdamW amsgrad": {"eps": 1e-2, "amsgrad": True},
    "Adamax": {"eps": 1e-2},
    "ASGD": {},
    "NAdam": {"eps": 1e-2},
    "RAdam": {"eps": 1e-2},
    "RMSprop": {"eps": 1e-1, "momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD nesterov": {"momentum": 0.9, "nesterov": True},
    "SGD dampened": {"momentum": 0.9, "dampening": 0.5},
    "SGD maximize": {"maximize": True},
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_torch_optimizers_on_shards(name):
    optimizer = partial(getattr(torch.optim, name.split()[0]), lr=0.02, **ELEMENTWISE[name])
    check(CLASSIFIER, optimizer, zero=2, clip_grad_norm=0.01, steps=4)


@pytest.mark.ranks(1, 2, 4)
@STAGES
@pytest.mark.parametrize(
    ("ours", "plain", "settings"),
    [
        (mw.HybridAdam, torch.optim.AdamW, {"eps": 1e-2}),
        (mw.HybridSGD, torch.optim.SGD, {"momentum": 0.9}),
        (mw.HybridLamb, Lamb, {"eps": 1e-2}),
    ],
    ids=["adam", "sgd", "lamb"],
)
def test_fused_optimizers_with_groups(zero, ours, plain, settings):
    def grouped(kind, parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2], "weight_decay": 0.2}, {"params": parameters[1::2]}]
        groups[1].update(lr=0.05, weight_decay=0.0)
        return kind(groups, lr=0.02, **settings)

    check(CLASSIFIER, partial(grouped, ours), partial(grouped, plain), zero=zero, steps=4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_matrix_wise_optimizers_get_whole_tensors_or_are_refused(name):
    def optimizer(parameters):
        return getattr(torch.optim, name)([each for each in parameters if each.dim() == 2], lr=0.01)

    for zero in (1, 2):
        with pytest.raises(mw.UnsupportedError, match=f"{name} .* Use zero=0"):
            start(Classifier(), optimizer, zero=zero)

    # Muon orthogonalises in bf16, which amplifies rounding, so both get identical gradients.
    plain = Classifier().to(current_world().device)
    engine, plain_optimizer = (
        start(copy.deepcopy(plain), optimizer, zero=0),
        optimizer(plain.parameters()),
    )
    for step in range(3):
        engine.forward_backward(CLASSIFIER.microbatches(0, 2 * engine.dp_rank)[step % 2 :])
        gradients = {key: each.to(engine.device) for key, each in engine.full_gradients().items()}
        for key, parameter in plain.named_parameters():
            parameter.grad = gradients.get(key)
        engine.step()
        plain_optimizer.step()
    assert_same(engine.full_state_dict(), plain.state_dict())


def _smoothed(outputs, batch):
    labels = batch["labels"][:, 1:].flatten()
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels, label_smoothing=0.1), labels.ne(-100).sum()


def _squares(outputs, batch):
    return outputs.square().mean() * batch["strength"]


CRITERIA = {
    "mean and weight": replace(
        stock_case("llama"),
        criterion=_smoothed,
        plain_loss=lambda model, batch: _smoothed(model(**batch), batch),
    ),
    "mean, by rows": replace(
        CLASSIFIER,
        batch=lambda generator: {"x": CLASSIFIER.batch(generator)["x"], "strength": 3.0},
        criterion=_squares,
        plain_loss=lambda model, batch: (_squares(model(batch["x"]), batch), len(batch["x"])),
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CRITERIA)
def test_criteria(name):
    check(CRITERIA[name], zero=2, steps=3)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_micro_batch_without_targets_adds_nothing(zero, family):
    case = stock_case(family)

    def batch(generator):
        batch = case.batch(generator)
        if generator.initial_seed() % 2:
            batch["labels"].fill_(-100)
        return batch

    check(replace(case, batch=batch, count=lambda step, rank: 2), zero=zero)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [True, False])
def test_a_criterion_that_divides_by_no_targets_adds_nothing(fused):
    def criterion(outputs, batch):
        logits, labels = outputs.logits.flatten(0, 1), batch["targets"].flatten()
        count = labels.ne(-100).sum()
        if fused:
            return F.cross_entropy(logits, labels, reduction="sum") / count, count
        return (logits.square().mean(1) * labels.ne(-100)).sum() / count, count

    def batch(generator):
        ids = torch.randint(3, 99, (2, 7), generator=generator)
        return {"input_ids": ids, "targets": ids * 0 - 100 if generator.initial_seed() % 2 else ids}

    def plain_loss(model, batch):
        return criterion(model(batch["input_ids"]), batch)

    check(Case(stock_case("llama").model, batch, plain_loss, criterion, lambda step, rank: 1))


def test_gradients_are_silenced_without_reading_the_condition():
    weight = torch.ones(3, requires_grad=True)
    for count in (0.0, 2.0):
        outputs = {"hidden": (weight * 2,), "other": None}
        silence_gradients(outputs, torch.tensor(count == 0))
        (outputs["hidden"][0].sum() / torch.tensor(count)).backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.ranks(2, 4, backends=BOTH)
@pytest.mark.parametrize(("zero", "group"), [(0, None), (1, None), (2, None), (1, 2), (2, 2)])
def test_a_loop_of_ones_own_sums_calls_and_averages_ranks(zero, group):
    """Ranks call backward unequally often, and read the gradients half-way."""
    world, plain = current_world(), Classifier()
    engine = start(copy.deepcopy(plain), zero=zero, zero_group_size=group)
    plain_optimizer = sgd(plain.parameters())
    for part in range(4):
        for rank in range(world.size):
            for batch in CLASSIFIER.microbatches(part, rank):
                # Two forward passes before one backward.
                ((plain(**batch) + 2 * plain(**batch)) / world.size).backward()
                if rank == world.rank:
                    engine.backward(engine(**batch) + 2 * engine(**batch), last=part == 1)
        assert_same(engine.full_gradients(), gradients_of(plain))
        if part == 2:
            engine.step()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
            assert_same(engine.full_state_dict(), plain.state_dict())


@pytest.mark.ranks(1, 3)
def test_evaluation_is_the_mean_over_all_targets():
    case, world = stock_case("gpt2", resid_pdrop=0.5), current_world()
    plain = case.model()
    engine = start(copy.deepcopy(plain), None)
    batches = [each for rank in range(world.size) for each in case.microbatches(0, rank)]
    with torch.no_grad():
        terms = [case.plain_loss(plain.eval(), batch) for batch in batches]
    expected = sum(loss * weight for loss, weight in terms) / sum(weight for _, weight in terms)
    result = engine.eval_step(case.microbatches(0, world.rank))
    assert result.loss == pytest.approx(float(expected), rel=1e-5)
    assert engine.model.training


@pytest.mark.ranks(2)
def test_compiled_blocks():
    from torch._dynamo.utils import counters

    counters.clear()
    shapes = {"input_ids": torch.randint(3, 99, (2, 9)), "labels": torch.randint(3, 99, (2, 9))}
    case = replace(stock_case("llama"), batch=lambda _: shapes)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # needs no C++ compiler
        check(case, zero=2, compile=True, recompute=True)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
