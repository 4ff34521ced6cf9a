"""Which table a model gets."""

from unittest import mock

import pytest
from torch import nn

from meshwright.policies import (
    QUERIES,
    Layout,
    Policy,
    Region,
    find_policy,
    lookup,
    mlp,
    models_without_table,
    register_policy,
)
from tests.models import stock_model


@pytest.fixture(autouse=True)
def _own_registry():
    with mock.patch.dict(lookup._registered):
        yield


def places(policy):
    return [region.at for region in policy.regions]


def test_a_table_is_spelled_out_for_the_model():
    policy = find_policy(stock_model("llama", num_hidden_layers=1))
    assert places(policy) == ["model.layers.0.self_attn", "model.layers.0.mlp"]
    assert policy.vocabulary == ("model.embed_tokens", "lm_head")


def test_each_tower_has_its_own_table():
    towers = {
        "a": stock_model("gpt2", n_layer=1),
        "b": stock_model("granite"),
        "c": nn.Linear(2, 2),
    }
    model = nn.ModuleDict(towers)
    assert places(find_policy(model)) == ["a.transformer.h.0.attn", "a.transformer.h.0.mlp"]
    assert [part.path for part in models_without_table(model)] == ["b"]


def test_without_a_table_the_policy_is_empty():
    assert find_policy(nn.Linear(2, 2)) == find_policy(stock_model("granite")) == Policy()


@pytest.mark.parametrize("by_class", [True, False])
@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_registered_policy_comes_first(family, by_class):
    model = stock_model(family)
    policy = Policy(regions=(mlp("*.1.mlp", "gate_proj", "up_proj", "down_proj"),))
    register_policy(type(model) if by_class else family, policy)
    assert places(find_policy(model)) == ["model.layers.1.mlp"]
    assert not models_without_table(model)


def test_a_table_passes_over_a_module_of_the_users():
    model = stock_model("llama", num_hidden_layers=1)
    block = model.model.layers[0]
    block.mlp = type("Custom", (type(block.mlp),), {"__module__": __name__})(model.config)
    assert places(find_policy(model)) == ["model.layers.0.self_attn"]


def test_bloom_stays_whole_where_it_reads_its_weights():
    assert not find_policy(stock_model("bloom", pretraining_tp=2, slow_but_exact=True)).regions


def test_slips_in_a_table_raise():
    with pytest.raises(TypeError, match=r"rows=\('out',\)"):
        Region(at="", columns={"in": QUERIES}, rows="out")
    with pytest.raises(ValueError, match="both columns and rows"):
        Region(at="", columns={"in": QUERIES})
    with pytest.raises(ValueError, match="'q', 'k' and 'v'"):
        Layout("gu")
    with pytest.raises(TypeError, match="a module's class"):
        register_policy(nn.Linear(2, 2), Policy())
