"""The numerical contract on hostile input, for all three products."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import hostile
from support.contract import WHOLE_TOLERANCE, assert_product, relative_error
from support.linear import ALL_E5M2, BF16, FP16, HYBRID, OPERATORS, PRODUCTS, check_product

# Large enough for the block-integer route, with a partial tile and a partial K block.
ROWS, DEPTH, COLUMNS = 70, 600, 67

every_product = pytest.mark.parametrize("which", PRODUCTS)


def gaussian_pair(rows=ROWS):
    return torch.randn(rows, DEPTH), torch.randn(COLUMNS, DEPTH)


@pytest.mark.parametrize("kind", hostile.KINDS, ids=lambda kind: kind.__name__)
def test_hostile_operands_at_every_strength(backend, kind):
    for step, strength in enumerate(hostile.STRENGTHS):
        for turn, which in enumerate(PRODUCTS):
            mirrored = (step + turn) % 2 == 1
            a, b = hostile.operands(kind, strength, ROWS, DEPTH, COLUMNS, mirrored)
            for operator in (BF16, HYBRID):
                check_product(operator, which, a, b, f"strength {strength}, {mirrored=},")


@settings(max_examples=100)
@given(
    kind=st.sampled_from(hostile.KINDS),
    log_strength=st.floats(0.5, 4.5),
    sizes=st.tuples(st.integers(48, 140), st.integers(32, 1100), st.integers(48, 140)),
    mirrored=st.booleans(),
    operator=st.sampled_from([BF16, HYBRID, ALL_E5M2]),
    which=st.sampled_from(PRODUCTS),
    seed=st.integers(0, 2**32),
)
def test_hostile_operands_of_any_size(
    backend, kind, log_strength, sizes, mirrored, operator, which, seed
):
    torch.manual_seed(seed)
    check_product(operator, which, *hostile.operands(kind, 10**log_strength, *sizes, mirrored))


@pytest.mark.parametrize(
    "kind",
    [hostile.spike_among_identical_values, hostile.identical_rows_and_columns],
    ids=lambda kind: kind.__name__,
)
def test_errors_that_repeat_in_every_k_block(backend, kind):
    for strength in hostile.STRENGTHS:
        a, b = hostile.operands(kind, strength, ROWS, 512, COLUMNS)
        check_product(BF16, "forward", a.repeat(1, 8), b.repeat(1, 8), f"strength {strength},")


def test_a_very_long_sum_of_values_too_small_for_the_dither(backend):
    # If these always round to zero, the error grows with K, and a variance only with its root.
    a, b = torch.full((512,), 4.8e-4).bfloat16().float(), torch.ones(512)
    a[0], a[1], b[0] = 16384, 208, 0
    a, b = a.repeat(1024), b.repeat(1024)
    result = BF16(a.expand(48, -1), b.expand(48, -1))
    assert relative_error(result, (a.double() @ b.double()).expand(48, 48)) <= WHOLE_TOLERANCE


@every_product
@pytest.mark.parametrize("operator", [BF16, HYBRID], ids=str)
def test_equal_values_do_not_overflow_the_integer_sums(backend, operator, which):
    # These fill a block's norm from just over one power of two to just under the next.
    for value in [1.0, 1.125, 1.40625, 1.4140625, 1.421875, 1.75, 1.984375, 1.9921875]:
        a, b = torch.full((ROWS, 1024), value), torch.full((COLUMNS, 1024), -value)
        check_product(operator, which, a, b, f"all {value},")
        a[:, 2:], b[:, 2:] = 0, 0
        check_product(operator, which, a, b, f"two of {value},")


EXPONENTS = [
    *[(-44, 0), (-44, 37), (-41, 30), (-39, 10), (-38, 0), (-37, 37), (-30, 30), (-30, -5)],
    *[(-23, 23), (-22, -22), (-20, -15), (-19, -19), (-19, 19), (-10, -25), (17, 17), (18, 0)],
    *[(19, 15), (20, -20), (34, 0), (38, -5), (38, -38)],
]


@every_product
@pytest.mark.parametrize("operator", [BF16, HYBRID], ids=str)
@pytest.mark.parametrize("rows", [2, ROWS])
def test_extreme_exponents(backend, operator, which, rows):
    for step, exponents in enumerate(EXPONENTS):
        first, second = exponents[:: -1 if step % 2 else 1]
        a, b = (tensor.clamp(-3, 3).double() for tensor in gaussian_pair(rows))
        a, b = (a * 10.0**first).float(), (b * 10.0**second).float()
        check_product(operator, which, a, b, f"1e{first} by 1e{second},")


@pytest.mark.parametrize("exponent", range(-128, -108, 2))
def test_normal_products_whose_sums_are_subnormal(backend, exponent):
    # Hardware bf16 units flush such sums to zero, and fp32 summation does not.
    a, b = ((1 + torch.rand_like(t)) * t.sign() * 2.0 ** (exponent // 2) for t in gaussian_pair())
    check_product(BF16, "forward", a[:, :32], b[:, :32])


@every_product
def test_rows_and_blocks_of_very_different_exponents(backend, which):
    a, b = gaussian_pair()
    check_product(BF16, which, a * torch.logspace(-44, 34, ROWS)[:, None], b, "rows,")
    check_product(BF16, which, a, b * torch.logspace(-44, 34, COLUMNS)[:, None], "columns,")
    features = torch.logspace(-36, 36, DEPTH)
    check_product(BF16, which, a * features, b / features, "features,")
    a[:, :512] *= 1e-25
    b[:, 512:] *= 1e-25
    check_product(BF16, which, a, b, "blocks,")


@every_product
@pytest.mark.parametrize("rows", [2, ROWS])
def test_fp16_subnormals_and_overflow(backend, which, rows):
    a, b = gaussian_pair(rows)
    check_product(FP16, which, a * 1e-6, b * 1e4)
    a[0, 5] = 7e4
    check_product(FP16, which, a, b)


@every_product
@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("rows", [2, ROWS])
def test_non_finite_values_spoil_only_their_own_outputs(backend, operator, which, rows):
    for value, side in itertools.product([math.nan, math.inf, -math.inf], range(2)):
        pair = gaussian_pair(rows)
        pair[side][0, 3] = pair[side][-1, -1] = value
        pair[1 - side][1] = 0  # Zero times infinity must not be skipped.
        check_product(operator, which, *pair, f"{value} in operand {side},")


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_an_operand_with_no_usable_amax(backend, operator, value):
    a, b = gaussian_pair()
    for which in PRODUCTS:
        check_product(operator, which, torch.full_like(a, value), b)
        check_product(operator, which, a, torch.full_like(b, value))


@pytest.mark.parametrize("operator", [BF16, HYBRID], ids=str)
def test_a_result_beyond_fp32_is_infinite(backend, operator):
    a, b = (tensor.abs() * 1e20 for tensor in gaussian_pair())
    assert not operator(a, b).isfinite().any()


@pytest.mark.parametrize(
    ("where", "factor", "block_integer", "message"),
    [
        (..., 1.0012, True, "whole result"),
        ((3, ...), 1.008, True, "row"),
        ((..., 3), 1.008, True, "column"),
        ((3, 3), math.nan, True, "non-finite"),
        (..., 1.001, False, "contract"),
    ],
)
def test_the_oracle_rejects_errors_just_beyond_the_contract(where, factor, block_integer, message):
    a, b = torch.randn(200, DEPTH).double(), torch.randn(200, DEPTH).double()
    result = (a @ b.T).float()
    assert_product(result, a, b, block_integer=block_integer)
    result[where] *= factor
    with pytest.raises(AssertionError, match=message):
        assert_product(result, a, b, block_integer=block_integer)
