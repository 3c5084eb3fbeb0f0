"""Grouped products, against float64 and against a Linear for each expert."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixprec
from mixprec import _ops
from mixprec._core.numerics import BF16, parse_numerics
from mixprec._ops.grouped import grouped_linear
from support.contract import relative_error


def by_expert(multiply, input, weight, indices, sums):
    rows = (input if input.dim() == 3 else input[:, None]).expand(*indices.shape, -1)
    result = rows.new_zeros(*indices.shape, weight.shape[1])
    for expert, matrix in enumerate(weight):
        result[indices == expert] = multiply(rows[indices == expert], matrix)
    return result.sum(1) if sums else result


def with_gradients(function, input, weight):
    operands = input.clone().requires_grad_(), weight.clone().requires_grad_()
    result = function(*operands)
    slopes = torch.arange(result.numel()).view_as(result).remainder(7).sub(3).to(result.dtype)
    return result, *torch.autograd.grad(result, operands, slopes)


@given(
    sizes=st.tuples(*map(st.integers, (0, 1, 1, 1, 1), (40, 3, 20, 70, 70))),
    flags=st.tuples(*[st.booleans()] * 3),
    threads=st.integers(1, 3),
)
def test_small_integers_are_exact(backend, set_threads, sizes, flags, threads):
    (tokens, choices, experts, rows, cols), (is_each, sums, transposed) = sizes, flags
    set_threads(threads)
    indices = torch.randint(experts + 1, (tokens, choices))  # The last one chooses none.
    input = torch.randint(-4, 5, (tokens, *[choices] * is_each, cols)).float()
    weight = torch.randint(-4, 5, (experts, rows, cols)).float()
    weight = weight.mT.contiguous().mT if transposed else weight
    found = with_gradients(
        lambda x, w: grouped_linear(x, w, indices, BF16, sums, torch.float32), input, weight
    )
    expected = with_gradients(
        lambda x, w: by_expert(torch.nn.functional.linear, x, w, indices, sums),
        input.double(),
        weight.double(),
    )
    assert all(x.double().equal(y) for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    "precision", [("fp16", None), ("fp8", None), ("fp8", mixprec.BlockScaling()), ("int8", None)]
)
def test_each_expert_is_a_linear_in_that_precision(precision):
    numerics, indices = parse_numerics(*precision), torch.randint(4, (50, 2))
    input, weight = torch.randn(50, 96), torch.randn(5, 40, 96)

    def linear(rows, matrix):
        return _ops.linear(rows, matrix, None, numerics, torch.float32)

    found = with_gradients(
        lambda x, w: grouped_linear(x, w, indices, numerics, False, torch.float32), input, weight
    )
    expected = with_gradients(lambda x, w: by_expert(linear, x, w, indices, False), input, weight)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_results_that_are_added_up_in_several_waves():
    indices, weight = torch.randint(9, (1500, 2)), torch.randint(-2, 3, (9, 3000, 4)).float()
    input = torch.randint(-2, 3, (1500, 2, 4)).float()
    result = grouped_linear(input, weight, indices, BF16, True, torch.bfloat16)
    assert result.float().equal(by_expert(torch.nn.functional.linear, input, weight, indices, True))


@pytest.mark.parametrize("index", [-1, 4, 1 << 40])
def test_an_index_out_of_range_is_refused(index):
    operands = torch.ones(1, 8), torch.ones(3, 2, 8), torch.tensor([[index]])
    with pytest.raises(IndexError, match=f"index {index} is out of range for 3 experts"):
        grouped_linear(*operands, BF16, True, torch.float32)


def test_second_derivatives():
    def penalty_gradients(multiply, *operands):
        input, weight = (x.requires_grad_() for x in operands)
        slopes = torch.autograd.grad(
            multiply(input, weight).sin().sum(), operands, create_graph=True
        )
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), operands)

    indices, input, weight = torch.randint(3, (9, 2)), torch.randn(9, 8), torch.randn(3, 5, 8) / 4
    found = penalty_gradients(
        lambda x, w: grouped_linear(x, w, indices, BF16, True, torch.float32),
        input.clone(),
        weight.clone(),
    )
    expected = penalty_gradients(
        lambda x, w: by_expert(torch.nn.functional.linear, x, w, indices, True),
        input.double(),
        weight.double(),
    )
    assert all(relative_error(*pair) < 0.03 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (lambda: mixprec.autocast("bf16"), torch.float32),
        (lambda: mixprec.accelerate(force=True), torch.bfloat16),
    ],
    ids=["region", "accelerate"],
)
def test_torchs_grouped_mm_reaches_it(context, dtype):
    offsets, indices = (
        torch.tensor([5, 5, 24], dtype=torch.int32),
        torch.tensor([[0]] * 5 + [[2]] * 19),
    )
    input, weight = torch.randn(24, 32).to(dtype), torch.randn(3, 16, 32).to(dtype)
    with context(), _ops.recording() as products:
        found = with_gradients(
            lambda x, w: torch._grouped_mm(x, w.mT, offsets, None, None), input, weight
        )
    expected = with_gradients(
        lambda x, w: by_expert(torch.nn.functional.linear, x, w, indices, True),
        input.double(),
        weight.double(),
    )
    assert len(products) >= 6 and found[0].dtype is dtype
    assert all(
        1e-4 < relative_error(*pair) < 0.01 for pair in zip(found[:2], expected, strict=False)
    )
    assert relative_error(found[2], expected[2]) < 0.01
