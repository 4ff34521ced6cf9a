"""The kernels over flat arrays, and the checks at the binding."""

import functools

import pytest
import torch

from meshwright.ops import accumulate, native, reduce_into, round_stochastically, sum_squares
from meshwright.ops.flat import copy_aside
from tests.ops.comparison import assert_near, unaligned

SIZES = pytest.mark.parametrize("size", [1, 37, 70001])
HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])


@SIZES
@pytest.mark.parametrize("source_type", native.FLOAT_TYPES)
def test_accumulate(device, dtype, source_type, size):
    source = unaligned(size, dtype=source_type, device=device, skip=3)
    out = torch.full((size + 2,), torch.nan, dtype=dtype, device=device)
    accumulate(out[1:-1], source, 0.5, add=False)
    accumulate(out[1:-1], source, torch.tensor(2.0, device=device))
    assert_near(out[1:-1], source.double() * 2.5, dtype)
    assert out[0].isnan()
    assert out[-1].isnan()


@pytest.mark.parametrize("size", [1, 3, 37, 700001])
def test_copy_aside(device, dtype, size):
    source = unaligned(size, dtype=dtype, device=device, skip=3)
    out = torch.full((size + 2,), torch.nan, dtype=dtype, device=device)
    copy_aside(out[1:-1], source)
    assert torch.equal(out[1:-1], source)
    assert out[[0, -1]].isnan().all()


@HALVES
def test_casts_equal_torchs_bit_for_bit(device, half):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(half)
    wide = torch.empty(2**16, device=device)
    accumulate(wide, every_half, add=False)
    torch.testing.assert_close(wide, every_half.float(), rtol=0, atol=0, equal_nan=True)

    ties = (wide[1:] + wide[:-1]) / 2
    random = torch.randint(-(2**31), 2**31, (2**18,), dtype=torch.int32).view(torch.float32)
    values = torch.cat([wide, ties, ties.nextafter(wide[1:]), random.to(device)])
    narrow = torch.empty_like(values, dtype=half)
    accumulate(narrow, values, add=False)
    torch.testing.assert_close(narrow, values.to(half), rtol=0, atol=0, equal_nan=True)


@HALVES
@pytest.mark.parametrize("value", [1.0003, -77.7, 3.3e-6, -1e-8])
def test_stochastic_rounding_picks_a_neighbour_without_bias(device, half, value):
    source = torch.full((2**18 + 1,), value, device=device)
    out, part = torch.empty_like(source, dtype=half), source.new_empty(1001, dtype=half)
    round_stochastically(out, source, number=5, offset=0, step=3)
    low, high = out.unique()
    assert low.float() < value < high.float()
    assert abs(low.view(torch.int16) - high.view(torch.int16)) == 1
    assert abs(out.double().mean() - value) < 0.005 * (high.double() - low.double())

    round_stochastically(part, source[:1001], number=5, offset=77, step=3)
    assert torch.equal(part, out[77:1078])
    round_stochastically(part, source[:1001], number=5, offset=77, step=4)
    assert not torch.equal(part, out[77:1078])


@pytest.mark.parametrize("kind", [*native.FLOAT_TYPES, torch.float64, torch.int64, torch.uint8])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_reduce_into(device, kind, count):
    for op, combine in {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}.items():
        inputs = [(torch.rand(20002) * 40).to(device, kind)[1:] for _ in range(count)]
        if kind.is_floating_point:
            inputs[0][3] = inputs[-1][9] = torch.nan
        wide = [each.float() if kind.itemsize == 2 else each.clone() for each in inputs]
        reduce_into(inputs[-1], inputs, op)
        expected = functools.reduce(combine, wide).to(kind)
        torch.testing.assert_close(inputs[-1], expected, rtol=0, atol=0, equal_nan=True)


def test_sum_squares_loses_nothing_on_long_arrays(device):
    tensors = [unaligned(size, device=device) for size in (0, 1, 1025, 5_000_003)]
    expected = sum(each.double().square().sum() for each in tensors)
    assert float(sum_squares(tensors, device)) == pytest.approx(float(expected), rel=1e-7)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, 40000, -1])
def test_sum_squares_reveals_overflow(device, bad, place):
    tensor = unaligned(70001, device=device)
    tensor[place] = bad
    assert not sum_squares([tensor], device).isfinite()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.zeros(5), "another size"),
        (torch.zeros(8)[::2], "contiguous"),
        (torch.zeros(4, dtype=torch.int64), "float32, bfloat16 or float16"),
        (torch.zeros(4, dtype=torch.complex64), "no tensors of type"),
        (torch.zeros(4, device="meta"), "on the CPU"),
    ],
)
def test_the_binding_checks_its_arguments(source, message):
    with pytest.raises(ValueError, match=message):
        accumulate(torch.zeros(4), source)
