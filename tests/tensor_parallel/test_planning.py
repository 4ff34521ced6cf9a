"""What is refused, what is left whole, and how shares are dealt."""

from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright import policies, tensor_parallel
from meshwright.mesh import current_world
from meshwright.policies import GATE_AND_UP, KEYS, QKV, QKV_BY_HEAD, QUERIES, Policy, Region
from meshwright.tensor_parallel import confirmation
from meshwright.tensor_parallel.division import Division, deal_tokens
from tests.models import CLASSIFIER, stock_case, stock_model
from tests.parity import check, start
from tests.tensor_parallel.cases import ATTENTION, Decoder, small_model, split_names


def group():
    return mw.ProcessGroupMesh(current_world().size).transport(0)


def test_every_rank_gets_the_keys_of_its_queries():
    for kv_heads, per_key, ranks in product(range(1, 7), range(1, 6), range(2, 10)):
        heads = kv_heads * per_key
        if heads < ranks:
            continue
        division = Division.of_heads(heads, kv_heads, ranks)
        assert [head for run in division.queries for head in run] == list(range(heads))
        queries, keys = [("q", head) for head in range(heads)], range(kv_heads)
        in_sections = queries + [(kind, head) for kind in "kv" for head in keys]
        by_head = sorted(in_sections, key=lambda each: each[1] // (per_key if "q" in each else 1))
        for layout, pieces in ((QKV, in_sections), (QKV_BY_HEAD, by_head)):
            for rank, runs in enumerate(division.ranges(layout, len(pieces))):
                wanted = {("q", head) for head in division.queries[rank]}
                wanted |= {(kind, head // per_key) for kind in "kv" for _, head in wanted}
                found = [pieces[index] for run in runs for index in run]
                assert found == [each for each in pieces if each in wanted] != []


@pytest.mark.parametrize("count", [8, 101, 50257, 151936])
def test_tokens_are_dealt_once_and_nearly_evenly(count):
    for ranks in range(2, 9):
        runs = deal_tokens(count, ranks)
        assert [token for run in runs for token in run] == list(range(count))
        assert 0 < min(map(len, runs)) <= max(map(len, runs)) <= 1.02 * count / ranks + 1


@pytest.mark.ranks(2)
def test_planning_changes_nothing_and_needs_no_values():
    with torch.device("meta"):
        model = stock_model("granite")
    before = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    with mock.patch.dict(confirmation._verdicts, clear=True):
        plan = tensor_parallel.plan(model, group())
    assert model.lm_head.weight in plan.splits
    assert [vars(module) for module in model.modules()] == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.ranks(4)
def test_more_ranks_than_heads_are_refused():
    with pytest.raises(mw.UnsupportedError, match=r"has 3. Any tp from 1 to 3 works"):
        start(stock_model("gpt2"), tp=4)
    with pytest.raises(mw.UnsupportedError, match=r"has 2. Any tp from 1 to 2 works"):
        start(stock_model("granite", num_attention_heads=2), tp=4)


@pytest.mark.ranks(2)
def test_a_model_without_a_policy_is_refused():
    for model in (CLASSIFIER.model(), small_model("MambaForCausalLM")):
        with pytest.raises(mw.UnsupportedError, match=r"nothing to divide.*register_policy"):
            start(model, tp=2)


def heads_on_the_first_rank_only(module):
    return 2 // (1 - current_world().rank)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("layout", "heads", "reason"),
    [
        (QUERIES, None, "down_proj is off by"),
        (GATE_AND_UP, heads_on_the_first_rank_only, "ZeroDivisionError"),
    ],
    ids=["wrong values", "an error on one rank"],
)
def test_a_wrong_guess_is_refused_on_all_ranks(layout, heads, reason):
    region = Region(at="*.mlp", heads=heads, columns={"gate_up_proj": layout}, rows=("down_proj",))
    with (
        mock.patch.dict(confirmation._verdicts, clear=True),
        mock.patch.object(policies, "guess_policies", return_value=[Policy(regions=(region,))]),
        pytest.raises(mw.UnsupportedError, match=reason),
    ):
        start(small_model("Phi3ForCausalLM"), tp=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 7}, "into 21 equal pieces, but its length is 60"),
        ({"heads": "n_heads"}, "by 'n_heads', which gives None"),
        ({"kv_heads": 2}, "5 heads, which do not make 2 equal groups"),
        ({"columns": {"qkv": QKV, "gate": KEYS}}, r"no module with blocks.\*.gate"),
        ({"attributes": {"dropout.p": "heads"}}, "gives no whole number"),
    ],
    ids=str,
)
def test_a_faulty_policy_is_refused(changes, message):
    class Faulty(Decoder):
        pass

    mw.register_policy(Faulty, Policy(regions=(replace(ATTENTION, **changes),)))
    with pytest.raises(mw.UnsupportedError, match=message):
        start(Faulty(), tp=2)


@pytest.mark.ranks(2)
def test_a_tie_to_a_whole_layer_is_refused():
    model = Decoder()
    model.extra = nn.Linear(20, 60)
    model.extra.weight = model.blocks[0].qkv.weight
    with pytest.raises(mw.UnsupportedError, match=r"qkv.weight and extra.weight are one parameter"):
        start(model, tp=2)


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input).tanh()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:tp=2 leaves")
def test_a_region_with_an_unknown_layer_stays_whole():
    def altered():
        model = stock_model("llama")
        model.model.layers[0].mlp.down_proj = Doubled(80, 48)
        return model

    divided = split_names(check(replace(stock_case("llama"), model=altered), tp=2))
    assert "model.layers.0.mlp.up_proj.weight" not in divided
    assert "model.layers.1.mlp.up_proj.weight" in divided
    if current_world().rank == 0:
        with pytest.warns(UserWarning, match="down_proj is a Doubled"):
            tensor_parallel.plan(altered(), group())
    else:
        tensor_parallel.plan(altered(), group())
