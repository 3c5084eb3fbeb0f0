"""Frozen layers that multiply in floating point, against float64 and ml_dtypes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mixprec
from mixprec import _C
from mixprec._core.recording import recording
from mixprec._ops.frozen import (
    DYNAMIC,
    PER_ROW,
    STATIC,
    UNROUNDED,
    WEIGHT_DTYPES,
    Scheme,
    frozen_convolution,
    frozen_linear,
    quantize_weight,
)
from support.contract import assert_product, is_block_integer, relative_error
from support.rounding import (
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    all_codes,
    assert_same_bits,
    encode,
    rounded,
    widen,
)

ROUNDINGS = [(torch.int8, UNROUNDED)] + [
    (dtype, activations)
    for dtype in (E4M3, E5M2)
    for activations in (UNROUNDED, PER_ROW, DYNAMIC, STATIC)
]
BLOCKS = [(0, 0), (128, 128), (1, 32), (3, 64), (7, 5), (1, 1), (2**62, 2**62), (4, 2**40)]


def draw_weight(shape, dtype, block=(0, 0)):
    values = torch.randn(shape) * 40
    codes = values.clamp(-128, 127).to(dtype) if dtype == torch.int8 else encode(values, dtype)
    grid = (
        [-(-size // side) for size, side in zip(shape, block, strict=True)]
        if block[0]
        else shape[:1]
    )
    return codes, torch.rand(grid) / 50 + 0.001


def real_weight(codes, scales, scheme):
    values = codes.double() if codes.dtype == torch.int8 else rounded(codes, codes.dtype)
    if not scheme.block_rows:
        return values * scales.double().reshape(-1, *[1] * (codes.dim() - 1))
    rows, cols = (torch.arange(size) for size in codes.shape)
    return values * scales.double()[rows[:, None] // scheme.block_rows, cols // scheme.block_cols]


def real_input(input, dtype, scheme):
    if scheme.activations == UNROUNDED or input.numel() == 0:
        return input.detach().double()
    scale = torch.tensor(scheme.input_scale) if scheme.activations == STATIC else None
    return torch.stack([rounded(sample, dtype, scale) for sample in input])


def check_linear(input, codes, scales, bias, scheme, dtype=torch.float32):
    """Returns the product that ran."""
    with recording() as products:
        output = frozen_linear(input, codes, scales, bias, scheme, dtype)
    assert output.dtype == dtype
    assert_product(
        output,
        real_input(input, codes.dtype, scheme),
        real_weight(codes, scales, scheme),
        block_integer=any(map(is_block_integer, products)),
        bias=bias,
    )
    return products[0] if products else None


@given(
    rows=st.sampled_from([0, 1, 2, 3, 7, 16, 17, 50]),
    depth=st.sampled_from([0, 1, 31, 64, 130, 577]),
    features=st.sampled_from([1, 2, 5, 33, 131]),
    rounding=st.sampled_from(ROUNDINGS),
    block=st.sampled_from(BLOCKS),
    dtype=st.sampled_from(FLOAT_DTYPES),
    has_bias=st.booleans(),
)
def test_linear_and_its_gradient(backend, rows, depth, features, rounding, block, dtype, has_bias):
    codes, scales = draw_weight((features, depth), rounding[0], block)
    scheme = Scheme(rounding[1], 0.004, block_rows=block[0], block_cols=block[1])
    input = (torch.randn(rows, depth) * torch.rand(rows, 1) * 4).to(dtype).requires_grad_()
    bias = torch.randn(features, dtype=dtype) if has_bias else None
    check_linear(input.detach(), codes, scales, bias, scheme, dtype)

    gradient = torch.randn(rows, features, dtype=dtype)
    frozen_linear(input, codes, scales, bias, scheme, dtype).backward(gradient)
    weight = real_weight(codes, scales, scheme)
    assert_product(input.grad, gradient.double(), weight.T, block_integer=False)


@pytest.mark.parametrize("block", [(0, 0), (128, 128), (1, 96), (5, 100)])
@pytest.mark.parametrize(
    ("rows", "depth", "features"), [(9, 8300, 70), (1, 40, 9000), (40, 2100, 45)]
)
def test_scales_follow_the_pieces_of_a_large_layer(set_threads, rows, depth, features, block):
    set_threads(3)
    codes, scales = draw_weight((features, depth), E4M3, block)
    scheme = Scheme(PER_ROW, block_rows=block[0], block_cols=block[1])
    check_linear(torch.randn(rows, depth), codes, scales, torch.randn(features), scheme)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
@pytest.mark.parametrize("rows", [1, 4, 40])
@pytest.mark.parametrize("flushes", [False, True])
def test_every_code_is_decoded_exactly(backend, dtype, rows, flushes):
    codes = torch.zeros(256, 200, dtype=torch.int8)
    codes[range(256), [i % 200 for i in range(256)]] = all_codes(E4M3).view(torch.int8)
    values = all_codes(E4M3).view(dtype)
    expected = values.float() if dtype == torch.int8 else torch.from_numpy(widen(values))
    torch.set_flush_denormal(flushes)
    try:
        weight = codes.view(dtype), torch.ones(256)
        output = frozen_linear(
            torch.ones(rows, 200), *weight, None, Scheme(UNROUNDED), torch.float32
        )
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(output, expected.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("rows", [4, 96])
def test_non_finite_values_stay_in_their_row_or_channel(rounding, rows):
    weight = torch.randn(160, 256)
    weight[5, 9] = math.inf
    input = torch.randn(rows, 256).bfloat16()
    input[0, 3], input[1, 255], input[2] = math.inf, math.nan, 0
    check_linear(input, *quantize_weight(weight, rounding[0]), None, Scheme(rounding[1], 0.01))


@pytest.mark.parametrize(
    "rounding", [ROUNDINGS[0], (E4M3, PER_ROW), (E5M2, PER_ROW), (E5M2, UNROUNDED)]
)
@pytest.mark.parametrize("rows", [2, 96])
@pytest.mark.parametrize(
    ("input_size", "weight_size"), [(1e37, 1e-9), (1e-37, 1e36), (1e-18, 1e-18)]
)
def test_extreme_sizes_with_an_ordinary_result(rounding, rows, input_size, weight_size):
    weight = quantize_weight(torch.randn(160, 256) * weight_size, rounding[0])
    input = (torch.randn(rows, 256) * input_size).bfloat16()
    check_linear(input, *weight, None, Scheme(rounding[1]))


@pytest.mark.parametrize("rounding", [ROUNDINGS[0], (E4M3, PER_ROW), (E5M2, PER_ROW)])
@pytest.mark.parametrize("uneven", ["channel", "row", "features"])
def test_the_guard_sees_uneven_scales(backend, rounding, uneven):
    input, weight = torch.randn(200, 512), torch.randn(200, 512)
    if uneven == "features":
        sizes = torch.logspace(-2, 2, 512)
        input, weight = input * sizes, weight / sizes
    else:
        # One line outweighs all others, and meets only the other side's smallest values.
        large, other = (weight, input) if uneven == "channel" else (input, weight)
        large[7, 1:], large[7, 0] = 0, 1e8
        other[::2, 0] *= 1e-4
    check_linear(input.bfloat16(), *quantize_weight(weight, rounding[0]), None, Scheme(rounding[1]))


def test_the_routes(backend):
    weight = quantize_weight(torch.randn(256, 512), E4M3)
    few = check_linear(torch.randn(1, 512), *weight, None, Scheme(PER_ROW))
    # A plug-in may borrow this entry.
    assert few.kernel.startswith("few_rows_")
    assert few.kernel == f"few_rows_{backend}" or "borrows" in few.reason
    input = torch.randn(256, 512)
    with recording() as converted:
        torch.ops.mp.fp8_linear(input, torch.randn(256, 512))
    many = check_linear(input, *weight, None, Scheme(PER_ROW))
    assert (many.kernel, many.redone) == (converted[0].kernel, 0)
    with mixprec.exact():
        assert not is_block_integer(check_linear(input, *weight, None, Scheme(PER_ROW)))


@given(
    axes=st.integers(1, 3),
    channels=st.sampled_from(
        [(3, 8, 1), (40, 3, 1), (36, 34, 1), (6, 4, 2), (20, 20, 20), (3, 6, 3), (1, 1, 1)]
    ),
    batch=st.sampled_from([1, 3]),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    padding=st.integers(0, 1),
    transposed=st.booleans(),
    channels_last=st.booleans(),
    rounding=st.sampled_from(ROUNDINGS),
    dtype=st.sampled_from(FLOAT_DTYPES),
)
def test_convolution_and_its_gradient(
    backend,
    axes,
    channels,
    batch,
    kernel,
    stride,
    padding,
    transposed,
    channels_last,
    rounding,
    dtype,
):
    inputs, outputs, groups = channels
    sides = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    codes, scales = draw_weight((*sides, *[kernel] * axes), rounding[0])
    scheme = Scheme(rounding[1], 0.004)
    input = torch.randn(batch, inputs, *[4, 5, 7][-axes:]) * torch.rand(batch, *[1] * (axes + 1))
    if channels_last:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    input = input.to(dtype).requires_grad_()
    bias = torch.randn(outputs)
    options = {"stride": stride, "padding": padding, "groups": groups}
    with recording() as products:
        output = frozen_convolution(
            input, codes, scales, bias, scheme, torch.float32, transposed=transposed, **options
        )
    stock = getattr(F, f"conv{'_transpose' if transposed else ''}{axes}d")
    images = real_input(input, codes.dtype, scheme).requires_grad_()
    expected = stock(images, real_weight(codes, scales, scheme), bias.double(), **options)
    assert output.shape == expected.shape
    tolerance = 1e-3 if any(map(is_block_integer, products)) else 1e-5
    assert relative_error(output, expected.detach()) < tolerance

    gradient = torch.randn_like(output)
    output.backward(gradient)
    expected.backward(gradient.double())
    torch.testing.assert_close(
        input.grad, images.grad.to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batch", [1, 3])
def test_each_image_of_a_large_convolution_has_its_own_scale(set_threads, layout, batch):
    set_threads(2)
    codes, scales = quantize_weight(torch.randn(96, 64, 3, 3), E4M3)
    input = torch.randn(batch, 64, 25, 25) * torch.logspace(-3, 3, batch).view(-1, 1, 1, 1)
    scheme = Scheme(PER_ROW)
    with recording() as products:
        images = input.contiguous(memory_format=layout)
        output = frozen_convolution(images, codes, scales, None, scheme, torch.float32)
    assert len(products) == 1
    expected = F.conv2d(real_input(input, E4M3, scheme), real_weight(codes, scales, scheme))
    assert max(map(relative_error, output, expected)) < 1e-3


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
@pytest.mark.parametrize("source", FLOAT_DTYPES)
def test_a_weight_is_rounded_with_a_scale_for_each_channel(dtype, source):
    weight = (torch.randn(3000, 200) * torch.logspace(-3, 3, 200)).to(source).t()
    weight[3], weight[100, 7], weight[199, 0] = 0, math.inf, math.nan
    before = weight.clone()
    codes, scales = quantize_weight(weight, dtype)
    assert_same_bits(weight, before)

    limit = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    expected = weight.float().abs().amax(1) / limit
    expected[3], expected[100] = 1, math.nan
    assert_same_bits(scales, expected)
    quotients = (weight.float() / scales[:, None]).nan_to_num(0)
    values = quotients.round() if dtype == torch.int8 else encode(quotients, dtype)
    assert codes.is_contiguous()
    assert torch.equal(codes.float(), values.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(2, 7)}, "input must match the weight"),
        ({"input": torch.ones(())}, "input must have more dimensions"),
        ({"input": torch.ones(8, 2).t()}, "input must be contiguous"),
        ({"input": torch.ones(2, 8).to(E4M3)}, "input must not be fp8"),
        ({"codes": torch.ones(4, 8)}, "weight must be int8 or fp8"),
        ({"codes": torch.ones(8, 4).to(E4M3).t()}, "weight must be a contiguous matrix"),
        ({"scales": torch.ones(3)}, "weight_scale must hold one value for each index"),
        ({"scales": torch.ones(4).half()}, "weight_scale must be float32"),
        ({"scales": torch.ones(1).expand(4)}, "weight_scale must be contiguous"),
        ({"bias": torch.ones(5)}, "bias must hold one float"),
        ({"scheme": Scheme(PER_ROW, block_rows=2, block_cols=4)}, "one value for each block"),
        ({"scheme": Scheme(PER_ROW, block_rows=2, block_cols=0)}, "sides are positive"),
        ({"scheme": Scheme(STATIC, 0.0)}, "input_scale must be finite and positive"),
        ({"scheme": Scheme(STATIC, math.nan)}, "input_scale must be finite and positive"),
        ({"scheme": Scheme(9)}, "unknown kind of activations"),
        ({"dtype": E4M3}, "output must not be fp8"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {
        "input": torch.ones(2, 8),
        "codes": torch.ones(4, 8).to(E4M3),
        "scales": torch.ones(4),
        "bias": None,
        "scheme": Scheme(PER_ROW),
        "dtype": torch.float32,
    }
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        *operands, dtype = (arguments | change).values()
        _C.frozen_linear(*operands, (), None, dtype, False, 1)


def test_a_convolution_and_a_gradient_check_their_sizes():
    codes, scheme = torch.ones(4, 2, 3, dtype=torch.int8), Scheme(UNROUNDED)
    rest = False, ([1], [0], [1], 1, False), False, 1
    form = scheme, (), False
    images, output = torch.ones(1, 2, 5), torch.empty(1, 4, 3)
    with pytest.raises(RuntimeError, match="weight_scale must hold"):
        _C.frozen_convolution(images, codes, torch.ones(2), None, *form, output, *rest)
    with pytest.raises(RuntimeError, match="weight must match the images"):
        _C.frozen_convolution(images, codes, torch.ones(4), None, *form, images, *rest)
    with pytest.raises(RuntimeError, match="gradient must match the weight"):
        _C.frozen_linear_gradient(
            images, codes.flatten(1), torch.ones(4), (0, 0), (), False, images.dtype, 1
        )
