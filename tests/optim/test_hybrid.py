"""The fused optimizers on their own, beside torch's on identical gradients."""

import copy
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.optim import LossScale, Segment, fused
from tests.ops.comparison import unaligned
from tests.optim.references import Lamb

PAIRS = {
    "adamw": (mw.HybridAdam, torch.optim.AdamW, {"weight_decay": 0.1, "betas": (0.8, 0.95)}),
    "adam": (partial(mw.HybridAdam, adamw_mode=False), torch.optim.Adam, {"weight_decay": 0.1}),
    "amsgrad": (mw.HybridAdam, torch.optim.AdamW, {"weight_decay": 0.1, "amsgrad": True}),
    "sgd": (mw.HybridSGD, torch.optim.SGD, {"weight_decay": 0.1}),
    "momentum": (mw.HybridSGD, torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (mw.HybridSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "lamb": (mw.HybridLamb, Lamb, {}),
    "uncorrected lamb": (mw.HybridLamb, Lamb, {"bias_correction": False}),
}


def parameters(device, dtype=torch.float32):
    new = partial(unaligned, device=device, dtype=dtype)
    tensors = new(), new(0), new(33, 7).t(), new(150_001), new(5).zero_(), new(3)
    return [nn.Parameter(each) for each in tensors]


def run(optimizers, steps):
    """Gives all the same gradients. The last parameter has one in every other step."""
    for step in range(steps):
        for twins in zip(*(each.param_groups[0]["params"] for each in optimizers), strict=True):
            gradient = torch.randn_like(twins[0])
            for parameter in twins:
                absent = step % 2 and parameter.shape == (3,)
                parameter.grad = None if absent else gradient.to(parameter.dtype, copy=True)
        for optimizer in optimizers:
            optimizer.step()


def weights(optimizer):
    return [each.detach().float() for each in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("name", PAIRS)
def test_equals_the_reference(device, name):
    ours, plain, settings = PAIRS[name]
    tensors = parameters(device)
    pair = ours(tensors, lr=0.01, **settings), plain(copy.deepcopy(tensors), lr=0.01, **settings)
    run(pair, steps=5)
    torch.testing.assert_close(*map(weights, pair))


@pytest.mark.parametrize(
    "kinds", [(mw.HybridAdam, torch.optim.AdamW), (torch.optim.AdamW, mw.HybridAdam)]
)
def test_state_passes_to_and_from_adamw(device, kinds):
    first = kinds[0](parameters(device), weight_decay=0.1)
    run([first], steps=3)
    second = kinds[1](copy.deepcopy(first.param_groups[0]["params"]))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run([first, second], steps=2)
    torch.testing.assert_close(weights(first), weights(second))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["adamw", "momentum", "lamb"])
def test_half_weights_move_by_updates_that_rounding_to_nearest_would_lose(device, half, name):
    ours, plain, settings = PAIRS[name]
    moved = []
    for kind, dtype in ((ours, half), (plain, torch.float32)):
        weight = nn.Parameter(torch.full((50_001,), 1.5, dtype=dtype, device=device))
        optimizer = kind([weight], lr=2e-4, **settings)
        for _ in range(40):
            weight.grad = torch.full_like(weight, 0.125)
            optimizer.step()
        moved.append(1.5 - float(weight.detach().double().mean()))
    assert moved[0] == pytest.approx(moved[1], rel=0.03)


def test_small_moments_of_fp16_weights_survive_a_reload():
    weight = nn.Parameter(torch.ones(9, dtype=torch.float16))
    weight.grad = torch.full_like(weight, 1e-4)
    first, second = mw.HybridAdam([weight]), mw.HybridAdam([weight])
    first.step()
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.state[weight], first.state[weight], rtol=0, atol=0)


def test_closures_hooks_and_version_counters():
    weight, calls = nn.Parameter(torch.ones(3)), []
    optimizer = mw.HybridAdam([weight], fused=True)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    stale = weight.square().sum()
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    assert calls == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("kind", [mw.HybridAdam, mw.HybridSGD, mw.HybridLamb])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_the_update_scales_writes_copies_and_skips_on_nan(device, kind, half):
    master, gradient = unaligned(2, 70001, device=device)
    rounded, states = master.to(half), defaultdict(dict)
    twin = nn.Parameter(master.clone())
    rounded[::7] = twin.data[::7] = 9.0  # the user's own change
    twin.grad = gradient * 0.5
    plain = kind([twin], lr=0.1)
    segments = [Segment(twin, master, gradient, rounded, number=0)]

    def update(scale):
        (call,) = fused.prepare(kind.rule, plain.param_groups[0], states, segments, scale)
        call()

    before = master.clone(), rounded.clone()
    update(torch.tensor(torch.nan, device=device))
    assert all(map(torch.equal, (master, rounded), before))
    assert not any(value.any() for value in states[twin].values())

    update(torch.tensor(0.5, device=device))
    plain.step()
    torch.testing.assert_close(master, twin.detach())
    assert torch.equal(rounded, master.to(half))
    assert states[twin]["step"] == 1


def test_the_loss_scale_forgives_one_overflow_and_stays_in_bounds():
    scale, values = LossScale(4.0), []
    for overflowed in [True] * 4 + [False] * 1000 + [True] * 2:
        scale.update(overflowed)
        values.append(scale.value)
    assert values[:4] == [4, 2, 1, 1]
    assert values[-4:] == [1, 2, 2, 1]
    top = LossScale(2.0**32, clean_steps=999)
    top.update(False)
    assert top.value == 2**32


@pytest.mark.parametrize("kind", [mw.HybridAdam, mw.HybridSGD])
def test_torchs_grad_scaler(kind):
    weight, scaler = nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(kind([weight], lr=0.1, fused=True))
    assert weight.tolist() == pytest.approx([0.9] * 3)
