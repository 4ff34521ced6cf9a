import copy
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

from meshwright.errors import UnsupportedError
from meshwright.loading import lazy_init, materialise, release, source_of
from meshwright.mesh.shares import Share, Split
from tests.models import FAMILIES, stock_model


def lazily(build, seed=0):
    torch.manual_seed(seed)
    with lazy_init():
        return build()


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class Computed(nn.Module):
    """Nothing in it is random, so lazy and ordinary ones must be equal."""

    def __init__(self):
        super().__init__()
        grid = torch.arange(24.0).view(4, 6)
        self.before = nn.Parameter(grid.sqrt())
        grid[1:3, ::2] *= -3
        self.after = nn.Parameter(grid.clone())
        self.turned = nn.Parameter(grid.t().reshape(3, 8))
        self.product = nn.Parameter(self.after.data @ self.after.data.T / 7)
        self.chosen = nn.Parameter(grid[grid > 10].unsqueeze_(0))
        self.scaled = nn.Parameter(torch.ones(3) * grid.max().item())
        self.listed = nn.Parameter(torch.tensor([grid[0, 1], grid[0, 2]]) + torch.ones(2))
        self.scalar = nn.Parameter(torch.ones([]) * 2.5)
        self.legacy = nn.Parameter(torch.Tensor(2, 3).fill_(4))
        self.sorted = nn.Parameter(grid.sort(descending=True).values)
        self.edited = nn.Parameter(torch.zeros(4, 6))
        self.edited.data.contiguous().view(-1)[5:9] = torch.tensor([1.0, 2, 3, 4])
        self.edited.data[torch.tensor([3])] = grid[0]
        self.edited.data.masked_fill_(grid < 0, 9)
        self.eye = nn.Parameter(nn.init.eye_(torch.empty(3, 5)))
        self.dirac = nn.Parameter(nn.init.dirac_(torch.empty(2, 2, 3)))
        self.register_buffer("sums", copy.deepcopy(grid).cumsum(0))
        self.rates = torch.linspace(0, 0.1, 3).tolist()
        self.hidden = {"mask": [torch.ones(3, 3).tril()]}


def test_computed_values_equal_an_ordinary_models():
    model, plain = lazily(Computed), Computed()
    assert torch.equal(model.sums, plain.sums)
    assert torch.equal(model.hidden["mask"][0], plain.hidden["mask"][0])
    assert model.rates == plain.rates
    assert_same_state(materialise(model), plain)


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_models_are_drawn_as_their_initialisers_would(family):
    model, plain = lazily(lambda: stock_model(family)), stock_model(family)
    for parameter in model.parameters():
        assert type(parameter) is nn.Parameter and not any(parameter.stride())
        assert parameter.isnan().all() and source_of(parameter)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    materialise(model)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours == 0, theirs == 0), name
        # Five standard errors of the difference between two samples.
        error = 5 * theirs.std() * (2 / theirs.numel()) ** 0.5
        assert abs(ours.mean() - theirs.mean()) <= error, name
        assert abs(ours.std() - theirs.std()) <= error, name
    drawn = [each.flatten()[-4:].tolist() for each in model.parameters() if each.std() > 0]
    assert len(set(map(tuple, drawn))) == len(drawn)


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.large = nn.Linear(700, 1000)
        self.large.weight.data.mul_(0.5)
        self.embedding = nn.Embedding(50, 9, padding_idx=3)
        self.position = nn.Parameter(torch.randn(5, 7, 3) * 0.02)
        self.truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(600, 500), a=-1, b=0.5))
        self.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(6, 11)))
        self.stacked = nn.Parameter(torch.stack([torch.rand(4, 3) for _ in range(5)]))
        self.joined = nn.Parameter(torch.cat([self.stacked.data, torch.randn(5, 2, 3)], dim=1))
        self.negative = nn.Parameter(-self.position.data)
        self.unset = nn.Parameter(torch.empty(40))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)


def test_recipes_keep_their_meaning():
    model = materialise(lazily(Drawn))
    assert 0.49 / 700**0.5 < model.large.weight.abs().max() <= 0.5 / 700**0.5
    assert len(model.large.weight.unique(dim=0)) == 1000
    assert model.embedding.weight.any(dim=1).tolist() == [row != 3 for row in range(50)]
    assert -1 <= model.truncated.min() < -0.99 and 0.49 < model.truncated.max() <= 0.5
    torch.testing.assert_close(model.orthogonal @ model.orthogonal.T, torch.eye(6))
    assert torch.equal(model.negative, -model.position)
    assert torch.equal(model.joined[:, :4], model.stacked)
    assert not model.unset.any()
    assert_same_state(*model.encoder.layers)  # torch starts them as copies of one


@pytest.mark.parametrize(("tp", "shards"), [(1, 3), (2, 2)])
def test_every_layout_reads_the_same_weights(tp, shards):
    model, whole = lazily(Drawn), materialise(lazily(Drawn))
    state = torch.get_rng_state()
    for parameter, expected in zip(model.parameters(), whole.parameters(), strict=True):
        source, length = source_of(parameter), parameter.shape[-1]
        halves = (range(length // 2),), (range(length // 2, length),)
        split = Split(parameter.dim() - 1, halves) if tp > 1 else None
        share = Share(("any",), 0, parameter.shape, split, (0,))
        parameter.data = torch.empty(0)
        for rank, shard in itertools.product(range(tp), range(shards)):
            count = share.shape_on(rank).numel()
            start, stop = count * shard // shards, count * (shard + 1) // shards
            boxes = [box for box, _ in share.pieces(torch.empty(stop - start), start, rank)]
            for box, part in zip(boxes, source.read(boxes), strict=True):
                assert torch.equal(part, expected[box])
                assert part.untyped_storage().nbytes() == part.nbytes
    assert torch.equal(torch.get_rng_state(), state)


def test_seeds_decide_the_weights_and_can_be_adopted():
    first, again, other = (lazily(Drawn, seed).joined for seed in (0, 0, 1))
    first, again, other = map(source_of, (first, again, other))
    adopted = other.with_seeds(first.seeds)
    assert first.fingerprint == again.fingerprint == adopted.fingerprint != other.fingerprint
    box = [(slice(0, 5), slice(0, 6), slice(0, 3))]
    assert torch.equal(first.read(box)[0], adopted.read(box)[0])
    assert not torch.equal(first.read(box)[0], other.read(box)[0])


def test_a_generator_of_ones_own_decides():
    def build():
        return nn.ParameterList([torch.randn(9, generator=torch.Generator().manual_seed(5))])

    assert_same_state(materialise(lazily(build, 0)), materialise(lazily(build, 1)))


def test_copies_are_lazy_tied_and_independent():
    model = lazily(lambda: stock_model("llama"))
    twin, cast = copy.deepcopy(model), copy.deepcopy(model).to(torch.bfloat16)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert not any(any(each.stride()) for each in [*twin.parameters(), *cast.parameters()])
    with lazy_init():
        twin.lm_head.weight.data[7] = 0
    materialise(model), materialise(twin), materialise(cast)
    assert_same_state(cast, copy.deepcopy(model).to(torch.bfloat16))
    assert model.lm_head.weight[7].all()
    model.lm_head.weight.data[7] = 0
    assert_same_state(twin, model)


def test_reads_undo_only_the_last_rounding():
    def build():
        exact = torch.arange(12.0).view(3, 4) / 7
        half = exact.bfloat16()
        return nn.ParameterList([half.t()[1:].contiguous(), half.float(), half * 2])

    box, exact = (slice(0, 3), slice(0, 3)), torch.arange(12.0).view(3, 4) / 7
    moved, widened, doubled = (source_of(each).read([box])[0] for each in lazily(build))
    assert torch.equal(moved, exact.t()[1:])
    assert torch.equal(widened, exact.bfloat16().float()[box])
    assert torch.equal(doubled, exact.bfloat16()[box] * 2)


def test_a_lazy_model_is_never_saved(tmp_path):
    model = lazily(lambda: stock_model("qwen3"))
    with pytest.raises(UnsupportedError, match="no weights yet"):
        model.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="no values yet"):
        torch.save(model, tmp_path / "model.pt")
    with pytest.raises(UnsupportedError, match="needs a tensor's memory"), lazy_init():
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_edits_inside_lazy_init_are_kept():
    model, plain = lazily(lambda: stock_model("qwen3")), stock_model("qwen3")
    with lazy_init():
        model.load_state_dict(plain.state_dict())
        model.resize_token_embeddings(104)
        nn.init.constant_(model.model.norm.weight, 3)
    assert all(map(source_of, model.parameters()))
    materialise(model)
    assert (model.model.norm.weight == 3).all()
    assert torch.equal(model.lm_head.weight[:101], plain.lm_head.weight)
    mean = plain.lm_head.weight.mean(0)
    torch.testing.assert_close(model.lm_head.weight[103], mean, atol=1e-4, rtol=0)


def _assign(parameter, data):
    parameter.data = data


UNRECORDED = {
    "init": lambda model: nn.init.normal_(model.lm_head.weight),
    "truncated": lambda model: nn.init.trunc_normal_(model.lm_head.weight),
    "data": lambda model: model.lm_head.weight.data.zero_(),
    "row": lambda model: model.lm_head.weight.data[3].fill_(1),
    "element": lambda model: model.lm_head.weight.data[3, 4].mul_(2),
    "slice": lambda model: _assign(model.lm_head.weight, model.lm_head.weight.data[5:]),
    "scale": lambda model: _assign(model.lm_head.weight, model.lm_head.weight.data * 2),
    "resize": lambda model: model.resize_token_embeddings(104, mean_resizing=False),
    "load": lambda model: model.load_state_dict(stock_model("qwen3").state_dict()),
    "rewrap": lambda model: setattr(model, "new", nn.Parameter(model.lm_head.weight.data)),
}


@pytest.mark.parametrize("edit", UNRECORDED)
def test_edits_outside_lazy_init_are_refused(edit):
    model = lazily(lambda: stock_model("qwen3"))
    with pytest.raises((UnsupportedError, RuntimeError), match=r"inside `with meshwright"):
        UNRECORDED[edit](model)
        materialise(model)


def test_lazy_and_ordinary_parameters_mix():
    model = nn.Sequential(lazily(lambda: nn.Linear(3, 4)), nn.Linear(4, 2))
    model[0].bias.data = torch.ones(4)
    assert [source_of(each) is None for each in model.parameters()] == [False, True, True, True]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    materialise(model)(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model[0].bias, 1 - model[0].bias.grad)


def test_a_lazy_model_refuses_use_until_it_is_released():
    model = lazily(lambda: nn.Linear(3, 4))
    for use in (lambda: model(torch.ones(3)), model.state_dict):
        with pytest.raises(UnsupportedError, match="no weights yet"):
            use()
    model.weight.data, model.bias.data = torch.ones(4, 3), torch.ones(4)
    release(model)
    assert model(torch.ones(3)).tolist() == [4] * 4
    assert not vars(model.weight) and not model._forward_pre_hooks


def test_errors_leave_torch_as_it_was():
    with pytest.raises(RuntimeError, match="size"), lazy_init():
        kept = torch.ones(3)
        kept.copy_(torch.ones(4))
    assert kept.tolist() == [1, 1, 1] and torch.ones(2).stride() == (1,)
    with pytest.raises(ValueError, match="read-only"), lazy_init():
        torch.ones(3).numpy()[0] = 2


MEMORY = """
import resource, torch
from meshwright.loading import lazy_init, source_of
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with lazy_init():
    torch.nn.Linear(2, 2).weight.data.mul_(2)
before = peak()
with lazy_init():
    model = torch.nn.Sequential(*(torch.nn.Linear(2**15, 2**15) for _ in range(100)))
    torch.nn.init.trunc_normal_(model[0].weight)
for layer in model.bfloat16()[:3]:
    source_of(layer.weight).read([(slice(900, 964), slice(0, 2**15))])
print((peak() - before) // 1024)
"""


def test_rows_of_a_400_gib_model_take_little_memory():
    run = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True)
    assert int(run.stdout) < 64  # MiB, where one weight has 4096
