"""The user's model, optimizer and random state keep their meaning, or the engine says why not."""

import copy
import gc
import pickle
import weakref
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
    gradients_of,
    plain_backward,
    sgd,
    start,
)

BATCHES = CLASSIFIER.microbatches(0, 0)
TEXT = stock_case("gpt2").microbatches(0, 0)
DROPOUT = {"resid_pdrop": 0.3, "attn_pdrop": 0.3}


@pytest.mark.ranks(2)
def test_ranks_start_from_the_first_ranks_model():
    torch.manual_seed(0)
    first = resnet18(4).state_dict()
    torch.manual_seed(current_world().rank)
    model = resnet18(4)
    model[0][1].running_mean += current_world().rank
    assert_same(start(model).full_state_dict(), first, (0, 0))


@pytest.mark.ranks(2)
def test_schedulers_new_groups_freezing_and_earlier_state():
    def prepare(model):
        optimizer = torch.optim.AdamW(model.layers.parameters(), eps=1e-2)
        plain_backward(model, BATCHES)
        optimizer.step()
        model.zero_grad()
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def change(step, model, optimizer):
        model.layers[0].requires_grad_(step != 1)
        if step == 2:
            optimizer.add_param_group({"params": model.out.parameters(), "lr": 0.3})

    plain = Classifier()
    model = copy.deepcopy(plain)
    (plain_optimizer, plain_scheduler), (optimizer, scheduler) = prepare(plain), prepare(model)
    engine = start(model, optimizer, lr_scheduler=scheduler, zero=2)
    for step in range(4):
        change(step, plain, plain_optimizer)
        change(step, model, optimizer)
        engine.train_step(BATCHES)
        plain_backward(plain, BATCHES)
        plain_optimizer.step()
        plain_scheduler.step()
        plain.zero_grad()
        assert_same(engine.full_state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop], ids=["fused", "other"])
def test_changes_to_half_weights_in_place_reach_the_masters(kind):
    plain = Classifier()
    engine = start(copy.deepcopy(plain), partial(kind, lr=0.0), precision="bf16")
    for model in (plain, engine.model):
        model.out.weight.data[:, ::2] = 0.5
    engine.train_step(BATCHES)
    assert_same(engine.full_state_dict(), plain.state_dict(), (0, 0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("owner", ["engine", "model", "optimizer"])
def test_every_zero_grad_drops_the_gradients(owner):
    plain, inputs = ThreeLinears(), torch.randn(2, 3, 5)
    engine = start(copy.deepcopy(plain), zero=2)
    engine.backward(engine(inputs[0]).sum())
    getattr(engine, owner, engine).zero_grad()
    engine.backward(engine(inputs[1]).sum())
    plain(inputs[1]).sum().backward()
    assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(2)
def test_gradients_flow_through_a_second_engine_as_in_a_gan():
    plain = [nn.Linear(3, 5), ThreeLinears()]
    engines = [start(copy.deepcopy(model), zero=2) for model in plain]
    optimizers, noise = [sgd(model.parameters()) for model in plain], torch.randn(4, 3)
    for _ in range(2):
        for (generator, critic), steppers in ((plain, optimizers), (engines, engines)):
            ours = steppers is engines
            (critic.optimizer if ours else steppers[1]).zero_grad()
            loss = critic(generator(noise).detach()).square().mean()
            critic.backward(loss) if ours else loss.backward()
            steppers[1].step()
            steppers[0].zero_grad()
            loss = -critic(generator(noise)).mean()
            generator.backward(loss) if ours else loss.backward()
            steppers[0].step()
    for engine, model in zip(engines, plain, strict=True):
        assert_same(engine.full_state_dict(), model.state_dict())


@pytest.mark.ranks(1)
def test_gradient_penalties_and_hooks_on_parameters():
    plain = ThreeLinears()
    engine = start(copy.deepcopy(plain))
    for model, call, backward in (
        (plain, plain, torch.Tensor.backward),
        (engine.model, engine, engine.backward),
    ):
        model.two.weight.register_hook(lambda gradient: gradient * 3)
        inputs = torch.linspace(-1, 1, 15).view(3, 5).requires_grad_()
        (slope,) = torch.autograd.grad(call(inputs).tanh().sum(), inputs, create_graph=True)
        backward(slope.square().sum())
    assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(1)
def test_logits_read_after_the_step_are_those_of_the_forward_pass():
    plain = stock_model("gpt2")
    engine = start(copy.deepcopy(plain), partial(torch.optim.SGD, lr=10.0))
    output = engine(**TEXT[0])
    engine.backward(output.loss)
    engine.step()
    expected = plain(**TEXT[0]).logits.detach()
    assert_same({"logits": output.logits.detach()}, {"logits": expected})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_statistics_are_averaged_and_updated_once(recompute):
    plain, inputs = resnet18(4), torch.randn(2, 6, 3, 40, 40)
    engine = start(copy.deepcopy(plain), recompute=recompute)
    engine.backward(engine(inputs[engine.dp_rank]).square().mean())
    engine.step()
    twins = [copy.deepcopy(plain) for _ in inputs]
    for twin, batch in zip(twins, inputs, strict=True):
        twin(batch)
    one, other = (dict(twin.named_buffers()) for twin in twins)
    expected = {name: (one[name] + other[name]) / 2 for name in one}
    assert_same(dict(engine.model.named_buffers()), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [True, False])
def test_recomputation_replays_dropout_and_keeps_fewer_activations(fused):
    plain, gradients, kept = stock_model("gpt2", **DROPOUT), [], []
    for recompute in (False, True):
        engine, sizes = start(copy.deepcopy(plain), recompute=recompute, fused=fused), []
        torch.manual_seed(5)

        def pack(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            engine.forward_backward(TEXT)
        gradients.append(engine.full_gradients())
        kept.append(sum(sizes))
    assert_same(*gradients)
    assert kept[1] < kept[0] / 3


@pytest.mark.ranks(2)
def test_dropout_differs_between_ranks_and_calls_and_leaves_the_generator_alone():
    engine = start(nn.Sequential(nn.Linear(1, 200), nn.Dropout(0.5)))
    state = torch.get_rng_state()
    masks = torch.stack([engine(torch.ones(1)) == 0 for _ in range(2)])
    assert torch.equal(torch.get_rng_state(), state)
    everyone = masks.new_empty(4, 200)
    engine.mesh.transport((1, 2)).all_gather(everyone, masks)
    assert len(everyone.unique(dim=0)) == 4


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_of_the_model_is_a_model_of_its_own(duplicate):
    engine = start(stock_model("llama"), partial(torch.optim.SGD, lr=1.0), recompute=True)
    before = engine.eval_step(TEXT).loss
    reference = start(duplicate(engine.model), None)
    engine.train_step(TEXT)
    assert reference.eval_step(TEXT).loss == before != engine.eval_step(TEXT).loss
    assert not reference(**TEXT[0]).loss.requires_grad


@pytest.mark.ranks(1)
def test_a_dropped_engine_is_freed_and_leaves_a_plain_model():
    model = Classifier()
    engine = start(model)
    engine.forward_backward(BATCHES)
    optimizer, chunks = engine.optimizer, weakref.ref(engine._parts.update.gradients)
    del engine
    gc.collect()
    assert chunks() is None
    model(BATCHES[0]["x"].to(model.gain.device)).sum().backward()
    optimizer.step()
    assert model.out.weight.grad.any()


@pytest.mark.ranks(2)
def test_a_step_that_failed_can_be_tried_again():
    plain = Classifier()
    engine = start(copy.deepcopy(plain))
    with pytest.raises(RuntimeError):
        engine.train_step([BATCHES[0], {"x": torch.ones(2, 99)}])
    engine.forward_backward(BATCHES)
    plain_backward(plain, BATCHES)
    assert_same(engine.full_gradients(), gradients_of(plain))
    assert_identical_on_all_ranks(engine.full_gradients().values())


class Regressor(ThreeLinears):
    def forward(self, x, y, kind):
        outputs = super().forward(x)
        if kind == "elements":
            return {"loss": F.mse_loss(outputs, y)}
        weights = torch.arange(1.0, 11.0, device=x.device)
        return (F.cross_entropy(outputs.flatten(0, 1), y.argmax(-1).flatten(), weights), outputs)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", ["elements", "class weights"])
def test_micro_batches_of_a_models_own_loss_add_up_to_the_whole_batch(kind):
    plain, x, y = Regressor(), torch.randn(1, 9, 5), torch.randn(1, 9, 10)
    engine = start(copy.deepcopy(plain))
    parts = zip(x.split(7, dim=1), y.split(7, dim=1), strict=True)
    engine.forward_backward([{"x": x, "y": y, "kind": kind} for x, y in parts])
    output = plain(x, y, kind)
    output["loss" if kind == "elements" else 0].backward()
    assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(2)
def test_the_defaults_train():
    model = stock_model("gpt2")
    engine = mw.initialize(model, mw.HybridAdam(model.parameters()))
    losses = [engine.train_step(TEXT).loss for _ in range(3)]
    assert losses == sorted(losses, reverse=True)
