"""Small runs to save and resume, and a way to see all of their state without a checkpoint."""

import copy
import resource
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

import meshwright as mw
from meshwright.mesh import current_world
from tests.models import CLASSIFIER, stock_case
from tests.parity import start

GPT2 = stock_case("gpt2", n_head=4)
DROPOUT = stock_case("gpt2", n_head=4, resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
adam = partial(mw.HybridAdam, lr=1e-2, eps=1e-3, weight_decay=0.1)


def begin(case=CLASSIFIER, optimizer=adam, seed=0, scheduled=True, **settings):
    """An engine whose weights and random numbers follow from `seed`."""
    torch.manual_seed(seed)
    model = case.model()
    optimizer = optimizer and optimizer(model.parameters())
    if optimizer and scheduled:
        settings["lr_scheduler"] = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return start(model, optimizer, criterion=case.criterion, **settings)


def train(engine, case, steps):
    """Each step has the same four micro-batches on every layout. Returns the losses."""
    losses = []
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        batches = [case.batch(generator) for _ in range(4)]
        losses.append(engine.train_step(batches[engine.dp_rank :: engine.dp_size]).loss)
    return losses


def everything(engine):
    """The whole weights and moments, and the settings, read from the engine's own parts."""
    state = engine.full_state_dict()
    if engine.optimizer is None:
        return state
    parameters, states = engine._parts.parameters, engine.optimizer.state
    for key in ("exp_avg", "exp_avg_sq"):
        runs = {each: found[key] for each, found in states.items() if key in found}
        wholes = parameters.join(runs, dict.fromkeys(engine.shares, torch.float32))
        state |= {f"{key} of {engine.shares[each].name}": whole for each, whole in wholes.items()}
    groups = [group | {"params": None} for group in engine.optimizer.param_groups]
    scheduler = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    return state | copy.deepcopy({"groups": groups, "scheduler": scheduler})


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        if isinstance(value, torch.Tensor):
            assert torch.equal(value.to_dense(), theirs[name].to_dense()), name
        else:
            assert value == theirs[name], name


def on_first_rank(action):
    """While the others wait."""
    world = current_world()
    host = world.host_transport(tuple(range(world.size)))
    host.barrier()
    if world.rank == 0:
        action()
    host.barrier()


@contextmanager
def no_room(applies=True):
    """The kernel refuses to let this process write more than 500 bytes to a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]) if applies else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


class Counting(nn.Linear):
    """Has extra state, and buffers of unusual kinds, all of which its outputs depend on."""

    def __init__(self):
        super().__init__(7, 7)
        self.calls = 0
        self.register_buffer("phase", torch.randn(7, dtype=torch.complex64))
        self.register_buffer("links", torch.randn(7, 7).relu().to_sparse())
        self.register_buffer("mask", torch.rand(7) > 0.3)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) @ self.links.to_dense() * self.phase.real * self.mask / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]
