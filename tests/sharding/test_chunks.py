"""What each ZeRO stage keeps on a rank, and when it communicates."""

from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.mesh import Share
from meshwright.ops.memory import Recycler
from meshwright.sharding.layout import ALIGNMENT, CAPACITY_BOUNDS, Kind, lay_out
from tests.parity import start


def test_layout_keeps_order_and_kinds_apart_and_gives_a_large_tensor_its_own_chunk():
    half, frozen = Kind(torch.bfloat16, True, True), Kind(torch.bfloat16, False, False)
    sizes = {"a": 5, "b": 70, "c": 1, "large": 3 * CAPACITY_BOUNDS[0], "d": 9}
    kinds = dict.fromkeys(sizes, half) | {"b": frozen}
    shares = [Share((name,), 0, torch.Size([size]), None, (0,)) for name, size in sizes.items()]
    layouts = lay_out([(None, each, kinds[each.name]) for each in shares], 0, CAPACITY_BOUNDS[0])
    assert [[slot.share.name for slot in each.slots] for each in layouts] == [
        ["a", "c"],
        ["b"],
        ["large"],
        ["d"],
    ]
    assert [slot.start for slot in layouts[0].slots] == [0, ALIGNMENT]
    assert layouts[0].size(shards=3) == 3 * ALIGNMENT


def test_room_is_reused_once_no_view_of_it_is_left():
    recycler, cpu = Recycler(), torch.device("cpu")
    view = recycler.empty(2**20, torch.float32, cpu)[:5]
    first = view.data_ptr()
    second = recycler.empty(2**20, torch.float32, cpu)
    del view
    assert second.data_ptr() != first == recycler.empty(2**20, torch.float16, cpu).data_ptr()


def deep_model():
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(32)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("options", "state_share", "gradient_share"),
    [
        ({"zero": 0}, 1, 1),
        ({"zero": 1}, 1 / 4, 1),
        ({"zero": 2}, 1 / 4, 1 / 4),
        ({"zero": 2, "zero_group_size": 2}, 1 / 2, 1 / 2),
    ],
    ids=str,
)
def test_each_stage_keeps_its_share(options, state_share, gradient_share):
    engine = start(deep_model(), mw.HybridAdam, precision="bf16", **options)
    gradients, size = engine._parts.update.gradients, 32 * 128 * 128
    open_chunks = []
    for layer in engine.model:
        layer.weight.register_post_accumulate_grad_hook(
            lambda _: open_chunks.append(sum(each._local is not None for each in gradients._chunks))
        )
    engine.backward(engine(torch.ones(2, 128)).sum())
    engine.step()
    moments = sum(state["exp_avg"].numel() for state in engine.optimizer.state.values())
    masters = sum(chunk.master.numel() for chunk in engine._parts.parameters.chunks)
    held = sum(each.shard.untyped_storage().nbytes() // 4 for each in gradients._chunks)
    assert (moments, masters, held) == (
        size * state_share,
        size * state_share,
        size * gradient_share,
    )
    assert max(open_chunks) == (1 if options["zero"] == 2 else len(gradients._chunks))


@pytest.mark.ranks(2, backends=("gloo",))
def test_reduction_starts_during_the_last_backward_and_runs_once():
    engine = start(deep_model(), criterion=lambda outputs, _: outputs.sum())
    lane, events = engine.mesh.transport((1, 2)).lane(), mock.Mock()
    engine.model[0].weight.register_hook(lambda _: events.first_layer() and None)
    with mock.patch.object(lane, "submit", wraps=lane.submit) as submit:
        events.attach_mock(submit, "submit")
        engine.train_step([{"input": torch.ones(2, 128)}] * 3)
    order = [call[0] for call in events.mock_calls if call[0] in ("first_layer", "submit")]
    assert order == ["first_layer"] * 2 + ["submit"] * 15 + ["first_layer", "submit"]  # 16 chunks
