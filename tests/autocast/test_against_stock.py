import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import mixprec
from layers.common import PRECISIONS
from mixprec._ops import recording
from support.contract import relative_error
from support.differential import CALLS, assert_agrees, cases, outcome
from support.same import assert_same


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("name", CALLS)
def test_odd_calls_agree_with_stock(name, precision):
    # Sums that einsum takes before it multiplies are not exact in fp8.
    tolerance = {"attention": 0.02, "einsum": 0.3 * (precision == "fp8")}.get(name, 0) + 1e-5
    with recording() as products:
        for call, case in cases(name, torch.float32, 200 if name == "attention" else 60):
            with torch.autocast("cpu", enabled=precision == "bf16"):
                stock = outcome(call)
            with mixprec.autocast(precision):
                assert_agrees(outcome(call), stock, case, tolerance)
    assert bool(products) == (name not in ("numpy_names", "in_place", "out"))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_causal_biases(precision, bias):
    heads = [torch.randn(1, 8, length, 16) for length in (8, 20, 20)]
    visible = torch.ones(8, 20, dtype=torch.bool).tril(12 * (bias is causal_lower_right))
    with mixprec.autocast(precision):
        result = F.scaled_dot_product_attention(*heads, attn_mask=bias(8, 20))
    assert relative_error(result, F.scaled_dot_product_attention(*heads, visible)) < 0.02


@pytest.mark.parametrize("precision", PRECISIONS)
def test_results_allow_the_views_that_stocks_do(precision):
    heads = torch.randn(2, 5, 3, 4).transpose(1, 2)
    with mixprec.autocast(precision):
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        product = torch.einsum("ijk,kl->jil", torch.randn(2, 3, 4), torch.randn(4, 5))
    assert attended.transpose(1, 2).is_contiguous()
    assert product.is_contiguous()


ZERO = torch.zeros(())
# Of a column and a row. torch.autocast rounds none of the first kind.
WITH_VECTORS = {
    "einsum": lambda a, b: torch.einsum("ik,kj->ij", a, b),
    "einsum of vectors": lambda a, b: torch.einsum("i,j", a[:, 0], b[0]),
    "einsum with a batch": lambda a, b: torch.einsum("...ik,...kj", a[None], b[None]),
    "outer": lambda a, b: torch.outer(a[:, 0], b[0]),
    "mv": lambda a, b: a.mv(b[:, 1]),
    "addmv": lambda a, b: torch.addmv(ZERO, a, b[:, 1]),
    "dot": lambda a, b: a[-1].dot(b[:, 1]),
}
WITH_MATRICES = {
    "matmul": lambda a, b: a[None] @ b,
    "mm": lambda a, b: a.mm(b),
    "bmm": lambda a, b: a[None].bmm(b[None]),
    "linear": lambda a, b: F.linear(a, b.t()),
    "addmm": lambda a, b: torch.addmm(b[0], a, b),
    "baddbmm": lambda a, b: torch.baddbmm(ZERO, a[None], b[None]),
    "addbmm": lambda a, b: torch.addbmm(ZERO, a[None], b[None]),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
    "tensordot of vectors": lambda a, b: torch.tensordot(a[:, 0], b[0], 0),
    "conv1d": lambda a, b: F.conv1d(a.t(), b.t()[..., None]),
    "conv_transpose1d": lambda a, b: F.conv_transpose1d(a.t(), b[..., None]),
}


@pytest.mark.parametrize("name", WITH_VECTORS | WITH_MATRICES)
def test_outer_products_are_spared(name):
    function = (WITH_VECTORS | WITH_MATRICES)[name]
    positions, frequencies = torch.arange(2048.0)[:, None], torch.rand(1, 8)
    for precision in PRECISIONS if name in WITH_VECTORS else ["fp8"]:
        with mixprec.autocast(precision):
            result = function(positions, frequencies)
        assert_same(result, function(positions, frequencies))


def test_the_operands_of_an_outer_product_may_differ_in_dtype_too():
    a, b = torch.randn(5, 1), torch.randn(1, 3).bfloat16()
    with mixprec.autocast("fp8"):
        result = a @ b
    assert_same(result, a * b)
