import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixprec
from mixprec._ops import recording
from support import differential
from support.contract import assert_product, is_block_integer, relative_error

SHAPES = {
    "mm": [(7, 33), (33, 10)],
    "bmm": [(3, 7, 33), (3, 33, 10)],
    "mv": [(7, 33), (33,)],
    "dot": [(33,), (33,)],
    "vdot": [(33,), (33,)],
    "addmm": [(7, 10), (7, 33), (33, 10)],
    "baddbmm": [(3, 7, 10), (3, 7, 33), (3, 33, 10)],
    "addbmm": [(7, 10), (3, 7, 33), (3, 33, 10)],
    "addmv": [(7,), (7, 33), (33,)],
}
SUMS = [name for name, shapes in SHAPES.items() if len(shapes) == 3]


def operands_of(name, dtype):
    return [torch.randn(shape).to(dtype) for shape in SHAPES[name]]


def assert_rounded_once(actual, reference):
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), reference, rtol=0.51 * eps, atol=2e-5)


@pytest.mark.parametrize("name", SHAPES)
def test_values_and_gradients(accelerated, dtype, name):
    operands = [x.requires_grad_() for x in operands_of(name, dtype)]
    wide = [x.detach().double().requires_grad_() for x in operands]
    with recording() as products:
        result = getattr(torch, name)(*operands)
    reference = getattr(torch, name)(*wide)
    assert len(products) == 1
    assert result.dtype == dtype
    assert_rounded_once(result, reference)
    gradient = torch.randn_like(result)
    result.mul_(1).backward(gradient)
    reference.backward(gradient.double())
    for ours, theirs in zip(operands, wide, strict=True):
        assert_rounded_once(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("room", ["fitting", "empty", "strided"])
def test_out_forms(accelerated, dtype, name, room):
    operands = operands_of(name, dtype)
    expected = getattr(torch, name)(*operands)
    out = {
        "fitting": torch.empty_like(expected),
        "empty": expected.new_empty(0),
        "strided": expected.new_empty((*expected.shape, 2))[..., 0],
    }[room]
    with recording() as products:
        assert getattr(torch, name)(*operands, out=out) is out
    assert products
    assert torch.equal(out, expected)


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("beta, alpha", [(1, 1), (1, -0.5), (0, 3), (-2.5, 0.25)])
def test_factors_broadcasting_and_in_place(accelerated, dtype, name, beta, alpha):
    full, a, b = operands_of(name, dtype)
    if beta == 0:
        full.fill_(math.nan)
    function, factors = getattr(torch, name), {"beta": beta, "alpha": alpha}
    for addend in (full[(0,) * (full.dim() - 1)], full.flatten()[0], full[..., :1], full):
        reference = function(addend.double(), a.double(), b.double(), **factors)
        assert_rounded_once(function(addend, a, b, **factors), reference)
    copy = full.clone()
    with recording() as products:
        assert getattr(full, name + "_")(a, b, **factors) is full
        function(copy, a, b, **factors, out=copy)
    assert len(products) == 2
    assert_rounded_once(full, reference)
    assert_rounded_once(copy, reference)


LAYOUTS = [
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: x[:1].expand_as(x),
    lambda x: x[:, :1].expand_as(x),
    lambda x: torch._neg_view(x),
]


@given(st.tuples(*[st.integers(0, 150)] * 3), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_any_size_and_layout_keeps_the_contract(accelerated, backend, sizes, left, right):
    m, k, n = sizes
    a, b = left(torch.randn(m, k).bfloat16()), right(torch.randn(k, n).bfloat16())
    with recording() as products:
        result = a @ b
    assert bool(products) == (0 not in sizes)
    block_integer = any(map(is_block_integer, products))
    assert_product(result, a.double(), b.double().T, block_integer=block_integer)


def test_exact_rules_out_the_block_integer_route(accelerated, backend):
    a = torch.randn(256, 512).bfloat16()
    with mixprec.exact(), recording() as products:
        a @ a.T
        torch.conv1d(a.view(1, 512, 256), a.view(256, 512, 1))
    assert len(products) >= 2
    assert not any(map(is_block_integer, products))


def test_non_finite_values_stay_visible(accelerated, dtype):
    a, b = operands_of("mm", dtype)
    a[2, 3], b[5, 1] = math.inf, math.nan
    assert torch.equal((a @ b).isfinite(), (a.double() @ b.double()).isfinite())


def test_second_derivatives_and_vmap(accelerated):
    def curvature(x, w):
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)[0]

    x, w = ((0.3 * t).requires_grad_() for t in operands_of("mm", torch.bfloat16))
    assert relative_error(curvature(x, w), curvature(x.double(), w.double())) < 0.03
    assert_rounded_once(torch.vmap(lambda row: row @ w)(x), x.double() @ w.double())


def test_forward_mode_gradients(accelerated):
    a, b = operands_of("dot", torch.bfloat16)
    _, tangent = torch.func.jvp(lambda a: a.dot(b), (a,), (b,))
    assert_rounded_once(tangent, b.double() @ b.double())


@pytest.mark.parametrize("name", differential.CALLS)
def test_odd_calls_agree_with_stock(name):
    calls = list(differential.cases(name, torch.bfloat16, 60))
    expected = [differential.outcome(call) for call, _ in calls]
    with mixprec.accelerate(force=True):
        for (call, case), stock in zip(calls, expected, strict=True):
            ours = differential.outcome(call)
            differential.assert_agrees(ours, stock, case, 0.02 * (name == "attention"))


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


BAD_CALLS = [
    lambda: torch.mm(ones(2, 3), ones(4, 5)),
    lambda: torch.mm(ones(2, 3), ones(3, 5).float()),
    lambda: torch.mm(ones(3), ones(3, 5)),
    lambda: torch.mm(ones(2, 3), ones(3, 5), out=torch.empty(2, 5)),
    lambda: torch.bmm(ones(2, 2, 3), ones(1, 3, 5)),
    lambda: torch.addmm(ones(4), ones(2, 3), ones(3, 5)),
    lambda: torch.addmm(ones(5).float(), ones(2, 3), ones(3, 5)),
    lambda: torch.addmm(ones(5), ones(2, 3), ones(3, 5), alpha=1j),
    lambda: ones(5).addmm_(ones(2, 3), ones(3, 5)),
    lambda: torch.addmv(ones(1, 2), ones(2, 3), ones(3)),
    lambda: torch.dot(ones(2), ones(3)),
    lambda: torch.conv2d(ones(1, 3, 4, 4), ones(2, 2, 1, 1)),
    lambda: torch.conv2d(ones(1, 3, 4, 4), ones(2, 3, 5, 5)),
    lambda: torch.conv2d(ones(1, 3, 4, 4), ones(2, 3, 1, 1), ones(3)),
    lambda: torch.conv2d(ones(1, 3, 4, 4), ones(2, 3, 1, 1), stride=0),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_errors_are_stocks(call):
    with pytest.raises(Exception) as stock:
        call()
    with mixprec.accelerate(force=True), pytest.raises(stock.type) as ours:
        call()
    assert str(ours.value) == str(stock.value)
