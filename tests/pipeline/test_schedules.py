"""Properties of every schedule, for every shape up to 8 stages and 20 micro-batches."""

import random
from itertools import combinations, pairwise, product

import pytest

from meshwright.pipeline import Action, DeadlockError, Schedule, make_schedule, simulate
from meshwright.pipeline.balance import balance

KINDS = [("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero-bubble", 2)]
SHAPES = list(product(range(1, 9), range(21)))
EACH_KIND = pytest.mark.parametrize(("name", "chunks"), KINDS)


@EACH_KIND
@pytest.mark.parametrize("training", [True, False])
def test_everything_runs_once_on_its_stage_without_deadlock(name, chunks, training):
    kinds = ["forward", "backward", "weights"][: training + 1 + (training and "zero" in name)]
    for stages, count in SHAPES:
        schedule = make_schedule(name, stages, count, chunks, training)
        for stage, actions in enumerate(schedule.actions):
            own = [chunk for chunk, at in enumerate(schedule.stage_of) if at == stage]
            assert sorted(actions) == sorted(product(kinds, own, range(count)))
        simulate(schedule)


@EACH_KIND
def test_activations_do_not_grow_with_the_micro_batches(name, chunks):
    for stages, count in SHAPES:
        peaks = simulate(make_schedule(name, stages, count, chunks)).peak_activations
        for stage, peak in enumerate(peaks):
            interleaved = 2 * (stages - stage - 1) + (chunks - 1) * stages + 1
            share = {"1f1b": stages - stage, "interleaved": interleaved, "zero-bubble": 2 * stages}
            assert peak <= min(share[name], count * chunks)


@EACH_KIND
def test_bubbles_are_the_published_ones(name, chunks):
    for stages in range(2, 9):
        count = 4 * stages
        bubble = simulate(make_schedule(name, stages, count, chunks)).bubble
        if name == "zero-bubble":  # each stage only waits for its first forward, or the step's end
            assert bubble == pytest.approx((stages - 1) / (6 * count + stages - 1))
        else:
            assert bubble == pytest.approx((stages - 1) / (chunks * count + stages - 1))


def test_the_simulator_finds_a_deadlock_and_follows_costs():
    forward, backward = (
        [Action(kind, chunk, 0) for chunk in range(2)] for kind in ("forward", "backward")
    )
    with pytest.raises(DeadlockError, match="backward"):
        simulate(Schedule((0, 1), ((backward[0], forward[0]), (forward[1], backward[1]))))
    result = simulate(make_schedule("1f1b", 2, 1), lambda action: 1 + 2 * action.chunk)
    assert (result.duration, result.idle) == (8, (0.75, 0.25))


def test_no_cut_has_a_faster_slowest_chunk():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.randint(1, 30) for _ in range(9)]
        allowed, count = generator.sample(range(1, 9), 5), generator.randint(1, 6)
        chunks = balance(costs, dict.fromkeys(allowed, 0), count)
        cuts = [index for index in range(1, 9) if chunks[index] != chunks[index - 1]]

        def slowest(cuts, costs=costs):
            return max(sum(costs[start:stop]) for start, stop in pairwise([0, *cuts, 9]))

        assert set(cuts) <= set(allowed) and len(cuts) == count - 1
        assert slowest(cuts) <= 1.01 * min(map(slowest, combinations(sorted(allowed), count - 1)))
