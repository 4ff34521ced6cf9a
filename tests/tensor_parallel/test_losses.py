"""What would see a slice, or a term of a gradient, in place of the whole is refused."""

import pytest

import meshwright as mw
from tests.models import stock_case, stock_model
from tests.parity import start


@pytest.mark.ranks(2)
def test_a_penalty_on_a_divided_weight_and_a_hook_on_a_gradient():
    model, (batch, _) = stock_model("llama"), stock_case("llama").microbatches(0, 0)

    def penalised(outputs, _):
        return outputs.loss + model.model.layers[0].mlp.up_proj.weight.square().sum()

    engine = start(model, tp=2, criterion=penalised)
    with pytest.raises(mw.UnsupportedError, match=r"reads model\.layers\.0\.mlp\.up_proj"):
        engine.train_step([batch])
    model.set_attn_implementation("eager")
    with pytest.raises(mw.UnsupportedError, match="output_attentions"):
        engine(**batch, output_attentions=True)
    engine.backward(engine(**batch).loss + model.model.norm.weight.sum())
    model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with pytest.raises(mw.UnsupportedError, match="hook on a parameter"):
        engine.backward(engine(**batch).loss)
