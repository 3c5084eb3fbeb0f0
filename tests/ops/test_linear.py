"""Values of the Linear operators and their gradients on ordinary data."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mixprec
from support.contract import assert_product, is_block_integer
from support.linear import (
    BF16,
    FP8_OPERATORS,
    FP16,
    HYBRID,
    OPERATORS,
    check_training_step,
    forward_and_backward,
    gaussian_problem,
    integer_problem,
    small_integers,
)
from support.rounding import E4M3, E5M2, FLOAT_DTYPES, assert_same_bits, encode, rounded

every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)

EDGE_SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97]
BLOCK_EDGES = [127, 129, 255, 256, 257, 511, 512, 513, 1023, 1025]


def assert_equals_stock(operator, *problem):
    actual = forward_and_backward(operator, *problem)
    expected = forward_and_backward(F.linear, *problem)
    for ours, stock in zip(actual, expected, strict=True):
        assert ours.dtype == stock.dtype
        assert torch.equal(ours, stock), [tuple(t.shape) for t in problem if t is not None]


@every_operator
@pytest.mark.parametrize("axis", range(3), ids=["rows", "in_features", "out_features"])
@pytest.mark.parametrize("others", [3, 67])
def test_integers_are_exact_at_edge_sizes(backend, operator, axis, others):
    for size in EDGE_SIZES + BLOCK_EDGES:
        sizes = [others] * 3
        sizes[axis] = size
        assert_equals_stock(operator, *integer_problem(*sizes))


@every_operator
@pytest.mark.parametrize(
    "sizes",
    [
        (70, 2600, 50),
        (2600, 70, 50),
        (50, 70, 4200),
        (3, 40_001, 2),
        (20_001, 5, 3),
        (1, 1100, 700),
    ],
    ids=str,
)
def test_long_dimensions(backend, operator, sizes):
    assert_equals_stock(operator, *integer_problem(*sizes))
    check_training_step(operator, *gaussian_problem(*sizes))


@every_operator
def test_a_layer_larger_than_the_cache_blocks(operator):
    assert_equals_stock(operator, *integer_problem(1101, 1203, 1305))


@pytest.mark.parametrize("operator", [BF16, FP16, *FP8_OPERATORS], ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 33, 10), (7, 33, 10), (100, 530, 70)], ids=str)
def test_operands_are_rounded_to_the_named_formats(backend, operator, sizes):
    check_training_step(operator, *gaussian_problem(*sizes))


@given(
    operator=st.sampled_from([BF16, FP16, *FP8_OPERATORS]),
    sizes=st.tuples(*[st.integers(1, 20) | st.integers(1, 150)] * 3),
    dtypes=st.tuples(*[st.sampled_from(FLOAT_DTYPES)] * 3),
    has_bias=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_sizes_and_dtypes(backend, operator, sizes, dtypes, has_bias, seed):
    torch.manual_seed(seed)
    problem = zip(gaussian_problem(*sizes), (*dtypes, dtypes[0]), strict=True)
    input, weight, bias, gradient = (tensor.to(dtype) for tensor, dtype in problem)
    check_training_step(operator, input, weight, bias if has_bias else None, gradient)


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [2, 70])
def test_a_16_bit_output_is_rounded_once(backend, operator, dtype, rows):
    input, weight, bias, _ = integer_problem(rows, 1700, 50)
    input, weight = input.abs(), weight.abs()  # Partial sums then need more than 11 bits.
    assert_same_bits(
        operator(input.to(dtype), weight, bias), F.linear(input, weight, bias).to(dtype)
    )


@every_operator
@pytest.mark.parametrize("rows", [1, 70])
def test_the_bias_is_not_rounded(backend, operator, rows):
    bias = torch.randn(50)
    output = operator(torch.zeros(rows, 64), torch.randn(50, 64), bias)
    assert torch.equal(output, bias.expand(rows, 50))


@pytest.mark.parametrize("operator", FP8_OPERATORS, ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.0173, 1e-5, 300.0])
@pytest.mark.parametrize("rows", [3, 70])
def test_given_scales_are_used_even_if_they_saturate(backend, operator, scale, rows):
    problem = gaussian_problem(rows, 90, 50)
    check_training_step(operator, *problem, input_scale=torch.tensor(scale))
    check_training_step(operator, *problem, weight_scale=torch.tensor([scale]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_a_scale_may_have_any_floating_dtype(dtype):
    scale = torch.full((1, 1), 0.375, dtype=dtype)
    check_training_step(HYBRID, *gaussian_problem(5, 9, 4), input_scale=scale, weight_scale=scale)


@pytest.mark.parametrize("input_dtype", [E4M3, E5M2, torch.float32], ids=str)
@pytest.mark.parametrize("weight_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("rows", [1, 70])
def test_float8_operands_are_taken_as_stored(backend, input_dtype, weight_dtype, rows):
    input, weight, bias, _ = gaussian_problem(rows, 90, 50)
    input, weight = encode(input, input_dtype), encode(weight, weight_dtype)
    for input_scale, weight_scale in [(None, None), (torch.tensor(0.3), torch.tensor(7.0))]:
        with mixprec._ops.recording() as products:
            output = HYBRID(input, weight, bias, input_scale, weight_scale)
        assert output.dtype == torch.float32
        x, w = rounded(input, E4M3, input_scale), rounded(weight, E4M3, weight_scale)
        assert_product(output, x, w, bias=bias, block_integer=is_block_integer(products[0]))


def test_a_float8_weight_passes_gradients_to_the_input(backend):
    input, weight, _, gradient = integer_problem(9, 40, 20)
    output = HYBRID(input.requires_grad_(), weight.to(E4M3), weight_scale=torch.tensor(0.5))
    assert torch.equal(torch.autograd.grad(output, input, gradient)[0], gradient @ weight / 2)


def test_the_default_fp8_format_is_hybrid():
    problem = gaussian_problem(9, 40, 20)
    default = forward_and_backward(torch.ops.mp.fp8_linear, *problem)
    assert all(map(torch.equal, default, forward_and_backward(HYBRID, *problem)))


@every_operator
@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (2, 1, 3, 2), (0,), (2, 0, 3)], ids=str)
def test_any_batch_dimensions(operator, batch):
    shapes = (*batch, 9), (5, 9), (5,), (*batch, 5)
    assert_equals_stock(operator, *(small_integers(*shape) for shape in shapes))


@every_operator
@pytest.mark.parametrize(
    "sizes", [(0, 9, 5), (4, 0, 5), (4, 9, 0), (0, 0, 0), (70, 0, 70)], ids=str
)
def test_empty_sizes(backend, operator, sizes):
    assert_equals_stock(operator, *integer_problem(*sizes))


@every_operator
def test_a_weight_may_be_a_vector(operator):
    assert_equals_stock(operator, small_integers(4, 9), small_integers(9), None, small_integers(4))


@every_operator
@pytest.mark.parametrize("shape", [(), (1,), (1, 5), (4, 1), (4, 5)], ids=str)
def test_a_bias_broadcasts(operator, shape):
    input, weight, _, gradient = integer_problem(4, 9, 5)
    assert_equals_stock(operator, input, weight, small_integers(*shape), gradient)


LAYOUTS = {
    "transposed": lambda t: t.t().contiguous().t(),
    "every other element": lambda t: torch.stack([t, t * 1000], -1)[..., 0],
    "padded rows": lambda t: F.pad(t, (1, 2), value=float("nan"))[..., 1:-2],
    "broadcast rows": lambda t: t[:1].expand_as(t),
    "broadcast columns": lambda t: t[..., :1].expand_as(t),
    "broadcast scalar": lambda t: t.flatten()[0].expand_as(t),
    "overlapping rows": lambda t: t.as_strided(t.shape, [1] * t.dim()),
    "lazily negated": lambda t: torch.complex(t.float(), t.float()).conj().imag.to(t.dtype),
}


@every_operator
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, operator, layout):
    for rows, dtype in [(3, torch.float32), (70, torch.float32), (70, torch.bfloat16)]:
        for position in range(4):
            problem = [tensor.to(dtype) for tensor in gaussian_problem(rows, 67, 53)]
            problem[position] = LAYOUTS[layout](problem[position])
            check_training_step(operator, *problem)


@every_operator
def test_batch_dimensions_that_cannot_be_merged(operator):
    input, gradient = torch.randn(6, 5, 9).transpose(0, 1), torch.randn(4, 6, 5).permute(2, 1, 0)
    check_training_step(operator, input, torch.randn(4, 9), torch.randn(4), gradient)


@every_operator
def test_operands_are_left_unchanged(operator):
    problem = gaussian_problem(70, 67, 53)
    copies = [tensor.clone() for tensor in problem]
    forward_and_backward(operator, *problem)
    assert all(map(torch.equal, problem, copies))


@every_operator
def test_an_edited_weight_is_seen(operator):
    input, weight, _, _ = integer_problem(70, 67, 53)
    operator(input, weight)
    weight.data.copy_(small_integers(53, 67))
    assert torch.equal(operator(input, weight), input @ weight.T)
