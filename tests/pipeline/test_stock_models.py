"""Stock models in a pipeline take the steps of one plain process."""

import copy
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

import meshwright as mw
from meshwright.mesh import current_world
from tests.models import FAMILIES, checkpointing_mixtral, stock_case, stock_model, text_batch
from tests.parity import assert_same, check, gradients_of, plain_backward, start

SCHEDULES = pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
ADAFACTOR = partial(torch.optim.Adafactor, eps=(1e-2, 1e-3))  # a small eps amplifies rounding


def deep(family="llama", counts=(5, 1, 3), **changes):
    """Replicas bring different numbers of micro-batches, each of another shape."""
    case = stock_case(family, num_hidden_layers=7, **changes)
    return replace(case, count=lambda step, rank: counts[(step + rank) % len(counts)])


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [text_batch(generator) for _ in range(count)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    check(stock_case(family), pp=2, clip_grad_norm=0.1)


@pytest.mark.ranks(2, 4, backends=("native", "gloo"))
@SCHEDULES
def test_any_number_and_shape_of_micro_batches(schedule):
    check(deep(), pp=current_world().size, schedule=schedule, clip_grad_norm=0.1, steps=3)


@pytest.mark.ranks(4)
@SCHEDULES
@pytest.mark.parametrize("zero", [0, 1, 2])
def test_a_tied_embedding_under_zero(schedule, zero):
    case = deep(counts=(3, 0, 1))
    engine = check(case, pp=2, zero=zero, schedule=schedule, clip_grad_norm=0.1, steps=3)
    stages = engine.shares[engine.model.lm_head.weight].stages
    assert stages == ((0,) if schedule == "zero-bubble" else (0, 1))


@pytest.mark.ranks(8)
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "zero": 2, "zero_group_size": 2},
        {"pp": 4, "zero": 2, "schedule": "zero-bubble"},
        {"pp": 2, "tp": 2, "zero": 2, "schedule": "interleaved", "pp_chunks": 3},
    ],
    ids=str,
)
def test_mixed_layouts(layout):
    check(deep(), clip_grad_norm=0.1, **layout)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", ["t5", "bart", "mixtral"])
def test_encoder_states_and_router_logits_cross_several_stages(family):
    check(stock_case(family), pp=4, recompute=True)


@pytest.mark.ranks(2)
@SCHEDULES
@pytest.mark.parametrize(
    "options",
    [{"recompute": True}, {"fused": False}, {"optimizer": ADAFACTOR, "zero": 0}],
    ids=["recompute", "unfused", "adafactor"],
)
def test_options(schedule, options):
    check(deep("qwen3", counts=(3,)), pp=2, schedule=schedule, steps=1, **options)


@pytest.mark.ranks(2)
@SCHEDULES
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_halves_give_what_they_give_without_a_pipeline(schedule, precision, autocast):
    """Cutting changes no arithmetic, so this is as sharp as a test in fp32."""
    model, batches = stock_model("llama", num_hidden_layers=3), texts(3)
    options = {"precision": precision, "autocast": autocast}
    if precision == "fp16":
        options["initial_scale"] = 256
    whole = start(copy.deepcopy(model), **options)
    whole.forward_backward(batches[whole.dp_rank :: 2])
    engine = start(model, pp=2, schedule=schedule, **options)
    engine.forward_backward(batches)
    assert_same(engine.full_gradients(), whole.full_gradients())
    assert engine.step().loss == pytest.approx(whole.step().loss, rel=1e-6)


@pytest.mark.ranks(2)
def test_transformers_own_checkpointing():
    check(replace(stock_case("mixtral"), model=checkpointing_mixtral), pp=2)


@pytest.mark.ranks(2)
def test_several_calls_before_a_step_count_as_one():
    plain, batches = stock_model("gpt2"), texts(4)
    engine = start(copy.deepcopy(plain), pp=2)
    for done in (1, 4):
        engine.forward_backward(batches[done // 4 : done])
        plain.zero_grad()
        plain_backward(plain, batches[:done])
        assert_same(engine.full_gradients(), gradients_of(plain))


@pytest.mark.ranks(2)
@SCHEDULES
def test_evaluation_and_outputs_on_request(schedule):
    plain = stock_model("llama", num_hidden_layers=3)
    batches = [each | {"output_hidden_states": True} for each in texts(3)]
    engine = start(copy.deepcopy(plain), pp=2, schedule=schedule)
    assert engine.eval_step(batches).outputs is None
    expected = plain_backward(plain, batches)
    for step in (engine.eval_step, engine.train_step):
        result = step(batches, return_outputs=True)
        assert result.loss == pytest.approx(expected, rel=1e-5)
        assert len(result.outputs) == (3 if engine.stages.is_last_stage() else 0)
        for ours, batch in zip(result.outputs, batches, strict=False):
            theirs = plain(**batch)
            assert not ours.logits.requires_grad
            assert_same(
                dict(enumerate([ours.logits, *ours.hidden_states])),
                dict(enumerate([theirs.logits, *theirs.hidden_states])),
            )


@pytest.mark.ranks(2, 4)
def test_dropout_does_not_depend_on_the_cut_or_on_recomputation():
    """T5's last dropout of the encoder feeds decoder layers on several stages."""
    model, batches, found = stock_model("t5", dropout_rate=0.3, num_layers=4), texts(2), []
    for options in ({}, {"recompute": True}, {"schedule": "zero-bubble"}):
        torch.manual_seed(current_world().rank)
        engine = start(copy.deepcopy(model), pp=current_world().size, **options)
        engine.forward_backward(batches)
        found.append(engine.full_gradients())
    assert_same(found[1], found[0])
    assert_same(found[2], found[0])
    engine.zero_grad()
    engine.forward_backward(batches)
    assert not torch.allclose(engine.full_gradients()["shared.weight"], found[0]["shared.weight"])


@pytest.mark.ranks(4)
@SCHEDULES
def test_a_stage_keeps_its_own_parameters_and_its_share_of_activations(schedule):
    model = stock_model("qwen3", num_hidden_layers=8)
    total = model.num_parameters()
    engine = start(model, pp=4, schedule=schedule)
    stored = [each for each in model.parameters() if all(each.stride())]
    assert sum(each.numel() for each in stored) < total / 3

    alive, counts = [], []

    def watch(module, args, output):
        alive.append(weakref.ref(args[0].untyped_storage()))
        counts.append(sum(each() is not None for each in alive))

    engine.train_step(texts(16))
    held = [each for each in model.model.layers if all(each.mlp.down_proj.weight.stride())]
    for layer in held:
        layer.mlp.down_proj.register_forward_hook(watch)
    engine.train_step(texts(16))
    chunks = len(engine.stages.chunks)
    peaks = mw.pipeline.simulate(mw.pipeline.make_schedule(schedule, 4, 16, chunks))
    assert max(counts) <= peaks.peak_activations[engine.stages.stage] * -(-len(held) // chunks)
    assert all(each() is None for each in alive)


@pytest.mark.ranks(4)
def test_blooms_held_layers():
    mesh = mw.ProcessGroupMesh(2, 2)
    stages = mw.PipelineStageManager(mesh, 1)
    assert mesh.coordinate() == divmod(mesh.rank, 2)
    assert stages.ranks == [[0, 1], [2, 3]][mesh.rank // 2]
    assert (stages.is_first_stage(), stages.is_last_stage()) == (not stages.stage, stages.stage)
    assert stages.get_next_rank() == stages.get_prev_rank() == mesh.rank ^ 1

    with mw.lazy_init():
        model = transformers.BloomModel(transformers.BloomConfig())
    policy = mw.get_policy(model, mw.ShardConfig(pipeline_stage_manager=stages))
    first = [model.word_embeddings, model.word_embeddings_layernorm, model.h[0]]
    assert isinstance(policy, mw.Policy)
    assert policy.get_held_layers() == [first, [model.h[1], model.ln_f]][stages.stage]


@pytest.mark.ranks(2)
def test_a_large_head_takes_the_place_of_blocks():
    stages = mw.PipelineStageManager(mw.ProcessGroupMesh(2), 0)
    with mw.lazy_init():
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    held = mw.get_policy(model, mw.ShardConfig(pipeline_stage_manager=stages)).get_held_layers()
    assert sum(block in held for block in model.transformer.h) == [9, 3][stages.stage]
