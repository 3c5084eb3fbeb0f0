"""Block scaling, and weight gradients in bf16."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixprec
from mixprec._core.numerics import Numerics
from mixprec._core.recipes import BlockScaling, CurrentScaling, DelayedScaling, Format
from mixprec._ops import convolution, linear
from support.bilinear import passes
from support.contract import assert_product, is_block_integer, relative_error
from support.rounding import E4M3, E5M2, finite_amax, rounded

RECIPES = {
    "deepseek": BlockScaling(),
    "fp32 scales": BlockScaling(power_of_two_scales=False, fp8_format=Format.HYBRID),
    "rowwise": BlockScaling.rowwise(),
    "mxfp8": BlockScaling.mxfp8(),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def in_blocks(matrix, dtype, recipe, square=False):
    """Rounds a block at a time, along the rows."""
    width = recipe.block_size or matrix.shape[1]
    height = width if square else 1
    result = torch.empty(matrix.shape, dtype=torch.float64)
    for row in range(0, matrix.shape[0], height):
        for column in range(0, matrix.shape[1], width):
            place = slice(row, row + height), slice(column, column + width)
            scale = float(finite_amax(matrix[place]) / np.float32(torch.finfo(dtype).max)) or 1.0
            if recipe.power_of_two_scales:
                scale = 2.0 ** math.ceil(math.log2(scale))
            result[place] = rounded(matrix[place], dtype, scale)
    return result


def layer(recipe):
    numerics = Numerics("fp8", recipe)
    return lambda input, weight: linear(input, weight, None, numerics, torch.float32)


def uneven(*shape):
    return torch.randn(shape) * torch.randn(shape[0], 1).mul(2).exp() * torch.randn(shape[1]).exp()


def check_blocks(recipe, input, weight, gradient):
    with mixprec._ops.recording() as products:
        results = passes(layer(recipe), input, weight, gradient)
    backward = E5M2 if recipe.fp8_format is Format.HYBRID else E4M3
    square = recipe.square_weight_blocks
    factors = [
        (in_blocks(input, E4M3, recipe), in_blocks(weight, E4M3, recipe, square)),
        (in_blocks(gradient, backward, recipe), in_blocks(weight.T, E4M3, recipe, square)),
        (in_blocks(gradient.T, backward, recipe), in_blocks(input.T, E4M3, recipe)),
    ]
    for result, (a, b), product in zip(results, factors, products, strict=True):
        assert_product(result, a, b, block_integer=is_block_integer(product))


@every_recipe
def test_each_product_rounds_its_own_blocks(backend, recipe):
    check_blocks(recipe, uneven(133, 150), uneven(35, 150), uneven(133, 35))


@every_recipe
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 33, 10), (7, 1, 3), (140, 290, 130)], ids=str)
def test_other_sizes_and_transposed_operands(recipe, sizes):
    rows, inputs, outputs = sizes
    check_blocks(recipe, uneven(inputs, rows).T, uneven(inputs, outputs).T, uneven(rows, outputs))


@every_recipe
def test_an_empty_batch(recipe):
    weight = torch.randn(5, 9)
    results = passes(layer(recipe), torch.randn(2, 0, 9), weight, torch.randn(2, 0, 5))
    assert [result.shape for result in results] == [(2, 0, 5), (2, 0, 9), (5, 9)]
    assert not results[2].any()


@every_recipe
def test_bad_and_extreme_rows_spoil_no_others(recipe):
    input, weight = torch.randn(6, 200), torch.randn(5, 200) / 100
    input[0, 3], input[1, 150] = math.inf, math.nan
    input[2], input[3], input[4] = 0, input[3] * 1e-25, input[4].sign() * 3.4e38
    input[4, 1:] = 0
    output = layer(recipe)(input, weight)
    assert output.isfinite().all(1).tolist() == [False, False, True, True, True, True]
    assert not output[2].any()
    for row in (3, 5):
        assert relative_error(output[row], F.linear(input[row].double(), weight.double())) < 0.15


def test_the_input_is_saved_in_8_bits_with_its_scales():
    input, weight = torch.randn(256, 64), torch.randn(8, 64, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        layer(BlockScaling())(input, weight)
    assert saved == [256 * 64 + 2 * 64 * 4]


@every_recipe
def test_blocks_compile_as_one_graph(recipe):
    torch._dynamo.reset()
    compiled = torch.compile(layer(recipe), fullgraph=True, backend="aot_eager")
    for rows in (5, 140):
        operands = torch.randn(rows, 40), torch.randn(6, 40), torch.randn(rows, 6)
        pairs = zip(passes(compiled, *operands), passes(layer(recipe), *operands), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kind", [CurrentScaling, DelayedScaling, BlockScaling])
@pytest.mark.parametrize("stock", [F.linear, F.conv1d])
def test_a_bf16_weight_gradient_changes_nothing_else(kind, stock):
    def results(recipe):
        ours = linear if stock is F.linear else convolution
        numerics = Numerics("fp8", recipe)
        return passes(lambda x, w: ours(x, w, None, numerics, torch.float32), *operands)

    input = torch.randn(4, 9, 9)
    weight = torch.randn(5, 9) if stock is F.linear else torch.randn(5, 9, 3)
    operands = input, weight, torch.randn_like(stock(input, weight))
    plain, mixed = results(kind()), results(kind(bf16_weight_gradient=True))
    assert torch.equal(plain[0], mixed[0])
    assert torch.equal(plain[1], mixed[1])
    expected = passes(stock, *(rounded(operand, torch.bfloat16) for operand in operands))[2]
    assert relative_error(mixed[2], expected) < 1e-6 < relative_error(plain[2], expected)


@pytest.mark.parametrize("size", [0, 16, 48, 1 << 20, 32.0, True])
def test_a_wrong_block_size(size):
    with pytest.raises((ValueError, TypeError), match="block_size"):
        BlockScaling(block_size=size)
