"""The guard judges a very long sum by the size of its result, not by its length alone."""

import pytest
import torch

import mixprec
from support.contract import WHOLE_TOLERANCE, is_block_integer, relative_error
from support.linear import multiply

ROWS = 56  # about the fewest that take the block-integer route


@pytest.fixture
def avx2():
    if "avx2" not in mixprec.backends():
        pytest.skip("the block-integer route needs AVX2")
    mixprec.set_backend("avx2")
    yield
    mixprec.set_backend(None)


# A block's values are nearly the most steps that they can be at 0.9, and the fewest at 1.1.
@pytest.mark.parametrize(
    ("deviation", "same_signs", "redone"), [(0.9, False, 0), (1.1, False, 1), (1.1, True, 0)]
)
def test_a_million_terms_are_redone_only_if_coarse_and_cancelling(
    avx2, deviation, same_signs, redone
):
    depth = 10**6
    values = deviation * torch.randn(depth + 2 * ROWS * 1000)
    values = (values.abs() if same_signs else values).bfloat16()
    a, b = values.unfold(0, depth, 1000)[: 2 * ROWS].chunk(2)

    def linear(a, b):
        return torch.ops.mp.bf16_linear(a.float(), b)

    result, product = multiply(linear, "forward", a, b)
    assert is_block_integer(product)
    assert product.redone == redone
    pieces = zip(a.split(8192, 1), b.split(8192, 1), strict=True)
    assert (
        relative_error(result, sum(x.double() @ y.double().T for x, y in pieces)) < WHOLE_TOLERANCE
    )
