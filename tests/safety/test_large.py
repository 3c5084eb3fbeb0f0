"""Tensors of more than 2^31 elements.

They are zero but for a few rows, at both ends and on both sides of element 2^31. So stock torch on
those rows is the reference, and pages that are only read take no memory.
"""

import contextlib
import math
import mmap
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from mixprec import _C
from support.rounding import E4M3

mp = torch.ops.mp
BF16 = torch.bfloat16
WIDTH = 1024
ROWS = 2**31 // WIDTH + 3
MARKED = torch.tensor([0, 1, ROWS // 2, ROWS - 4, ROWS - 3, ROWS - 1])

heavy = pytest.mark.skipif("TEST_LARGE" not in os.environ, reason="run by `make test-large`")


def small(*shape, dtype=BF16):
    """Sums of these are exact in fp32, and never -0."""
    return torch.randint(1, 4, shape).to(dtype)


def zeros(*shape, dtype=BF16):
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def spread(rows):
    """A matrix with these rows at the marked places."""
    matrix = zeros(ROWS, rows.shape[1], dtype=rows.dtype)
    for place, row in zip(MARKED, rows, strict=True):
        matrix[place] = row
    return matrix


def nonzero_bytes(tensor):
    flat = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
    return sum(int(part.count_nonzero()) for part in flat.split(1 << 20) if part.max() > 0)


def assert_spread(actual, expected, dim=0, places=MARKED):
    found = torch.stack([actual.detach().select(dim, place) for place in places], dim)
    assert torch.equal(found.float(), expected.to(actual.dtype).float())
    assert nonzero_bytes(actual) == nonzero_bytes(found) > 0


def passes(function, input, weight, gradient):
    operands = [tensor.detach().requires_grad_() for tensor in (input, weight)]
    output = function(*operands)
    return output.detach(), *torch.autograd.grad(output, operands, gradient)


def stock_passes(function, *tensors):
    return passes(function, *(tensor.double() for tensor in tensors))


def test_amax():
    values = zeros(ROWS, WIDTH, dtype=E4M3)
    values[0, 0], values[-1, -1] = 2, -3
    assert mp.amax(values) == 3


def test_one_row_on_a_large_fp8_weight():
    input, weight = small(1, WIDTH, dtype=E4M3), small(6, WIDTH, dtype=E4M3)
    assert_spread(mp.fp8_linear(input, spread(weight)), input.double() @ weight.double().T, 1)


@heavy
def test_casts():
    rows = small(6, WIDTH)
    rows[-1, -1] = 8
    stored, amax = mp.encode(spread(rows), E4M3, torch.tensor(2.0))
    assert amax == 8
    assert_spread(stored, rows / 2)
    assert_spread(mp.decode(stored, BF16, torch.tensor(2.0)), rows)


@heavy
@pytest.mark.parametrize("thin", [2, 16])
@pytest.mark.parametrize("large", ["input", "weight", "output"])
def test_linear(large, thin):
    inputs, outputs = (thin, WIDTH) if large == "output" else (WIDTH, thin)
    rows, other, gradient = small(6, inputs), small(outputs, inputs), small(6, outputs)
    expected = stock_passes(F.linear, rows, other, gradient)
    # A large weight gives the transposed product.
    swapped = lambda weight, input: mp.bf16_linear(input, weight).T  # noqa: E731
    function = swapped if large == "weight" else mp.bf16_linear
    output, of_rows, of_other = passes(function, spread(rows), other, spread(gradient))
    assert_spread(output, expected[0])
    assert_spread(of_rows, expected[1])
    assert torch.equal(of_other, expected[2].to(BF16))


def exact_layer(weight, precision):
    layer = nn.Linear(1, 1, bias=False)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight)
    return mixprec.quantize(layer, precision, "per_row" if precision == "int8" else "dynamic")


@heavy
@pytest.mark.parametrize(
    ("precision", "large", "thin"),
    [
        ("int8", "input", 16),
        ("int8", "weight", 1),
        ("int8", "weight", 16),
        ("int8", "output", 16),
        ("fp8", "input", 2),
        ("fp8", "weight", 1),
    ],
)
def test_frozen_linear(precision, large, thin):
    inputs, outputs = (thin, WIDTH) if large == "output" else (WIDTH, thin)
    input, weight = small(6, inputs), small(outputs, inputs)
    if large == "weight":
        input, weight = weight, input
    # With these peaks every scale is a power of two.
    input[:, 0], weight[:, 0] = (126, 127) if precision == "int8" else (7, 7)
    input[:, 1] = 0
    expected = input.double() @ weight.double().T
    if large == "weight":
        assert_spread(exact_layer(spread(weight), precision)(input), expected, 1)
    else:
        assert_spread(exact_layer(weight, precision)(spread(input)), expected)


def spread_image(rows, layout):
    """One image of 4 channels. Returns it, and the places of these rows in it."""
    height = ROWS // 4 + 2
    places = [0, height // 2, height - 1]
    if layout == "last":
        image = zeros(1, height, WIDTH, 4).permute(0, 3, 1, 2)
    else:
        image = zeros(1, 4, height, WIDTH)
    image[:, :, places] = rows
    return image, places


@heavy
@pytest.mark.parametrize(("layout", "groups"), [("first", 1), ("last", 1), ("first", 4)])
def test_convolution(layout, groups):
    rows, gradient = small(1, 4, 3, WIDTH), small(1, 4, 3, WIDTH)
    weight = small(4, 4 // groups, 1, 3)
    options = {"padding": (0, 1), "groups": groups}
    expected = stock_passes(lambda x, w: F.conv2d(x, w, **options), rows, weight, gradient)
    image, places = spread_image(rows, layout)
    output, of_image, of_weight = passes(
        lambda x, w: mp.bf16_conv2d(x, w, **options),
        image,
        weight,
        spread_image(gradient, layout)[0],
    )
    assert_spread(output, expected[0], 2, places)
    assert_spread(of_image, expected[1], 2, places)
    assert torch.equal(of_weight, expected[2].to(BF16))


@heavy
def test_int8_convolution():
    rows, weight = small(1, 4, 3, WIDTH), small(4, 4, 1, 3)
    rows[0, -1, -1, -1] = weight[:, 0, 0, 0] = 127
    layer = nn.Conv2d(4, 4, (1, 3), padding=(0, 1), bias=False)
    layer.weight = nn.Parameter(weight.clone())
    image, places = spread_image(rows, "first")
    expected = F.conv2d(rows.double(), weight.double(), padding=(0, 1))
    assert_spread(mixprec.quantize(layer)(image), expected, 2, places)


@heavy
def test_fused_update():
    rows, gradient = 4 * small(6, WIDTH), small(6, WIDTH)
    weight, low = spread(rows), zeros(ROWS, WIDTH)
    sgd, rate = 0, 0.5 + 2**-12
    factors = [1, 0, 1, rate, *[0] * 7]
    update = weight, low, spread(gradient), None, None, None, 0, factors
    _C.update(sgd, [update], torch.get_num_threads())
    expected = rows.float() - rate * gradient.float()
    assert_spread(weight, expected)
    assert_spread(low.view(torch.int16), expected.view(torch.int32).to(torch.int16))


@heavy
def test_master_weights_are_set_up_in_pieces():
    rows = small(6, WIDTH)
    model = torch.nn.ParameterList([spread(rows)])
    mixprec.master_weights(model, torch.optim.SGD(model.parameters()))
    assert_spread(model[0].detach(), rows)
