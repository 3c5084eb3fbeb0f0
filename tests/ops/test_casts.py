"""encode, decode and amax, bit for bit against ml_dtypes."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import rounding
from support.rounding import E4M3, E5M2, FLOAT_DTYPES, FORMATS, all_codes, assert_same_bits

mp = torch.ops.mp
every_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def rounding_boundaries(dtype):
    """Every value of the format and every tie, each with its two fp32 neighbours."""
    values = all_codes(dtype).double()
    values = values[values.isfinite()].abs().unique()
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])  # The tie with overflow too.
    points = torch.cat([values, (values[:-1] + values[1:]) / 2]).float()
    up, down = torch.tensor(math.inf), torch.tensor(-math.inf)
    extremes = torch.tensor([math.inf, math.nan, 3.4e38, 1e-45])
    points = torch.cat([points, points.nextafter(up), points.nextafter(down), extremes])
    return torch.cat([points, -points])


def check_encode(input, dtype, scale=None):
    stored, amax = mp.encode(input, dtype, None if scale is None else torch.tensor(scale))
    assert_same_bits(stored, rounding.encode(input, dtype, scale or 1.0))
    assert amax.item() == rounding.finite_amax(input)


@every_format
def test_encode_every_rounding_boundary(backend, dtype):
    check_encode(rounding_boundaries(dtype), dtype)


@every_format
@pytest.mark.parametrize("scale", [0.25, 3.0, 0.0123, 2.0**-126, 1e30])
def test_encode_divides_by_the_scale(backend, dtype, scale):
    # Multiplying by the reciprocal would move some of these across a tie.
    check_encode(rounding_boundaries(dtype) * scale, dtype, scale)


@every_format
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
def test_encode_every_16_bit_code(backend, source, dtype):
    check_encode(all_codes(source), dtype)
    check_encode(all_codes(source), dtype, 0.7)


@every_format
def test_encode_random_bit_patterns(backend, dtype):
    patterns = torch.randint(-(2**31), 2**31, (200_003,)).int()
    nans_with_low_payloads = torch.tensor([0x7F800001, -0x7FFFFF, 0x7FFFFFFF, -1]).int()
    check_encode(torch.cat([nans_with_low_payloads, patterns]).view(torch.float32), dtype)


@pytest.mark.parametrize(
    ("dtype", "largest", "infinity"), [(E4M3, 448, math.nan), (E5M2, 57344, math.inf)], ids=str
)
def test_fp8_saturates_finite_values_only(backend, dtype, largest, infinity):
    input = torch.tensor([3e38, -3e38, math.inf, -math.inf]).repeat(17)
    expected = torch.tensor([largest, -largest, infinity, -infinity]).repeat(17)
    for scale in (None, torch.tensor(1e-10)):  # The second quotient overflows fp32 itself.
        assert_same_bits(mp.encode(input, dtype, scale)[0].float(), expected)


@every_format
@pytest.mark.parametrize("target", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("scale", [None, 0.37, 2.0**-126, 1e35])
def test_decode_every_code(backend, dtype, target, scale):
    codes = all_codes(dtype)
    with np.errstate(all="ignore"):
        expected = rounding.from_numpy(rounding.widen(codes) * np.float32(scale or 1), target)
    assert_same_bits(mp.decode(codes, target, scale and torch.tensor(scale)), expected)


@every_format
def test_every_short_length(backend, dtype):
    for length in range(70):
        input = torch.randn(length + 1)[1:]
        check_encode(input, dtype)
        stored = rounding.encode(input, dtype)
        assert_same_bits(mp.decode(stored, torch.float32), stored.float())


@every_format
def test_strided_and_scalar_tensors(dtype):
    for view in [
        lambda t: t.permute(2, 0, 1),
        lambda t: t[1:, ::2, 3:],
        lambda t: t[:1, :, :1].expand(4, -1, 9),
        lambda t: t[2, 3, 4],
        lambda t: t[:, :0],
    ]:
        input = torch.randn(5, 6, 37)
        check_encode(view(input), dtype)
        stored = view(input.to(dtype))
        assert_same_bits(mp.decode(stored, torch.float32), stored.float())
        assert mp.amax(view(input)).item() == rounding.finite_amax(view(input))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@given(data=st.data(), length=st.one_of(st.integers(1, 200), st.just(150_001)))
def test_amax_is_the_largest_finite_magnitude(backend, dtype, data, length):
    input = torch.full((length,), 0.5, dtype=dtype)
    for value in (-1000.0, math.inf, -math.inf, math.nan):
        input[data.draw(st.integers(0, length - 1))] = value
    assert mp.amax(input).item() == rounding.finite_amax(input)


@pytest.mark.parametrize("values", [[], [0.0, -0.0], [math.nan, math.inf]], ids=str)
def test_amax_of_nothing_finite_or_nonzero_is_zero(values):
    assert mp.amax(torch.tensor(values)).item() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_pass_straight_through(dtype):
    input, scale = torch.randn(4, 9, requires_grad=True), torch.tensor(4.0)
    gradient = torch.randint(-7, 8, (4, 9)).float()
    stored, _ = mp.encode(input, dtype, scale)
    output = mp.decode(stored, torch.float32, scale)
    assert torch.equal(torch.autograd.grad(output, input, gradient)[0], gradient)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_gradients_pass_through_an_fp8_round_trip(dtype):
    input, scale = torch.randn(4, 9, requires_grad=True), torch.tensor(0.5)
    gradient = torch.randint(-7, 8, (4, 9)).float()
    output = mp.decode(mp.encode(input, dtype, scale)[0], torch.float32, scale)
    assert torch.equal(torch.autograd.grad(output, input, gradient)[0], gradient)
