"""BatchNorm with its residual and ReLU, against float64 and against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from mixprec._ops.training.batch_norm import normalize_batch
from support.compiled import Wrapped
from support.contract import relative_error
from support.training import call_whole, gradients, saved_tensors, steps_of

SHAPES = [(9, 1), (1100, 5), (3, 2100, 2), (2, 3, 4500), (4, 33, 7, 7), (3, 40, 2, 19, 17)]
SHAPES += [(300, 1100), (12, 150, 7, 7)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@given(shape=st.sampled_from(SHAPES), flags=st.tuples(*[st.booleans()] * 3))
def test_both_passes_and_the_running_statistics(backend, shape, flags):
    is_last, has_residual, has_relu = flags
    order = (0, *range(2, len(shape)), 1) if is_last else tuple(range(len(shape)))
    operands = [3 * torch.randn(shape) + 20, *torch.randn(2, shape[1]), torch.randn(shape)]
    own, wide = (
        [x.to(t, copy=True).requires_grad_() for x in operands] for t in (None, torch.float64)
    )
    running = torch.ones(2, shape[1])
    exact = running.double()
    options, residual = (0.3, 0.01, has_relu, order), own[3] if has_residual else None
    result = normalize_batch(*own[:3], residual, tuple(running), options, dtype=torch.float32)
    expected = F.batch_norm(wide[0], *exact, *wide[1:3], True, 0.3, 0.01) + has_residual * wide[3]
    assert (result - (expected.relu() if has_relu else expected)).norm() < 1e-5 * expected.norm()
    assert relative_error(running, exact) < 1e-6 and result.permute(order).is_contiguous()
    gradient, count = torch.randn(shape), 3 + has_residual
    passed = gradient * (result > 0) if has_relu else gradient
    found = torch.autograd.grad(result, own[:count], gradient)
    for each, wanted in zip(
        found, torch.autograd.grad(expected, wide[:count], passed), strict=True
    ):
        assert (each - wanted).norm() < 1e-5 * gradient.norm()


def with_relu(operands, is_last, dtype):
    dims = operands[0].dim()
    order = (0, *range(2, dims), 1) if is_last else tuple(range(dims))
    return normalize_batch(*operands, (), (0.1, 0.01, True, order), dtype=dtype)


@given(
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 5),
    needs=st.tuples(*[st.booleans()] * 4).filter(any),
    is_last=st.booleans(),
)
def test_any_dtypes_and_only_the_gradients_that_are_needed(backend, dtypes, needs, is_last):
    shapes = (3, 37, 41), 37, 37, (3, 37, 41)
    own = [
        torch.randn(x).to(t).requires_grad_(n)
        for x, t, n in zip(shapes, dtypes, needs, strict=False)
    ]
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in own]
    result = with_relu(own, is_last, dtypes[4])
    expected = F.batch_norm(wide[0], None, None, *wide[1:3], True, 0.1, 0.01) + wide[3]
    result.sum().backward()  # Its gradient is broadcast.
    expected.backward((result > 0).double())
    pairs = [(x.grad, y.grad) for x, y in zip(own, wide, strict=True) if x.requires_grad]
    for found, wanted in (result, expected.relu()), *pairs:
        assert relative_error(found, wanted) < max(1e-5, torch.finfo(found.dtype).eps)


@pytest.mark.parametrize("shape", [(200, 1100), (1, 3, 70000), (12, 150, 7, 7)], ids=str)
@pytest.mark.parametrize("is_last", [False, True])
def test_the_bits_do_not_depend_on_the_threads(shape, is_last, set_threads):
    operands = [torch.randn(x, requires_grad=True) for x in (shape, shape[1], shape[1], shape)]
    gradient, results = torch.randn(shape), []
    for threads in 1, 5:
        set_threads(threads)
        result = with_relu(operands, is_last, torch.float32)
        results.append((result, *torch.autograd.grad(result, operands, gradient)))
    assert all(map(torch.equal, *results))


def test_only_an_open_relu_passes_on_a_gradient_that_is_not_finite(backend):
    input = torch.tensor([[-1.0, -1.0], [1.0, 1.0]], requires_grad=True)
    result = with_relu([input, None, None, None], False, torch.float32)
    (found,) = torch.autograd.grad(result, input, torch.tensor([[torch.inf, 1], [1, torch.inf]]))
    assert found.isfinite().tolist() == [[True, False]] * 2


def test_a_tiny_gradient_of_huge_values_keeps_its_digits():
    input, gradient = (1e15 * torch.randn(64, 3)).requires_grad_(), 1e-12 * torch.randn(64, 3)
    result = normalize_batch(
        input, None, None, None, (), (0.1, 0.01, False, (0, 1)), dtype=input.dtype
    )
    expected = F.batch_norm(input.double(), None, None, training=True)
    found, wanted = (torch.autograd.grad(x, input, gradient)[0] for x in (result, expected))
    assert relative_error(1e27 * found, 1e27 * wanted) < 1e-5


class Block(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join = join
        self.main, self.side = (
            nn.Sequential(nn.Conv2d(4, 6, 1, bias=False), nn.BatchNorm2d(6, affine=affine))
            for affine in (True, False)
        )

    def forward(self, x):
        return self.join(self.main(x), self.side(x), self)


def in_place(main, side, block):
    main += side
    return F.relu(main, inplace=True)


def seen_twice(main, side, block):
    alias = main[:]
    main += side
    return alias * main.relu()


def reads_statistics(main, side, block):
    mean = block.side[1].running_mean * 1
    return (side + main).relu() + mean[:, None, None]


JOINS = [(in_place, 0), (seen_twice, 1), (reads_statistics, 1)]


@pytest.mark.parametrize(("join", "relus"), JOINS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_block_is_as_in_eager(join, relus, layout):
    eager = Block(join).to(memory_format=layout)
    model = mixprec.compile(copy.deepcopy(eager))
    for batch in 3, 5:
        input = torch.randn(batch, 4, 5, 7).contiguous(memory_format=layout)
        output, expected = call_whole(model, input), eager(input)
        assert (steps_of(output)["BatchNorm"], steps_of(output)["Relu"]) == (2, relus)
        torch.testing.assert_close(output, expected, check_stride=True)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())
        weights = torch.randn_like(output)
        found = gradients(model, (output * weights).sum())
        assert relative_error(found, gradients(eager, (expected * weights).sum())) < 1e-4


@pytest.mark.parametrize(
    "precision", [("bf16", None), ("fp8", None), ("fp8", mixprec.DelayedScaling())]
)
def test_values_between_convolutions_are_bf16(precision):
    def stage():
        return nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()

    stock, input = nn.Sequential(*stage(), *stage()), torch.randn(4, 8, 9, 9)
    eager = mixprec.convert(copy.deepcopy(stock), precision[0], recipe=precision[1])
    model = mixprec.compile(copy.deepcopy(eager))
    call_whole(model, input)
    output, kept = saved_tensors(lambda: model(input))
    assert output.dtype is torch.float32
    assert sum(x.shape == input.shape and x.dtype is torch.float32 for x in kept) == 1
    weights = torch.randn_like(output)
    found, own, exact = (gradients(m, (m(input) * weights).sum()) for m in (model, eager, stock))
    assert relative_error(found, exact) < 0.06 + 1.5 * relative_error(own, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_stays_visible(dtype, value):
    model = mixprec.compile(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()))
    input = torch.randn(8, 3, dtype=dtype)
    input[2, 1] = value
    output = call_whole(model, input)
    assert output.dtype is dtype and output.isnan().all(0).tolist() == [False, True, False]


@pytest.mark.parametrize("allowed", ["div", "mul", "rsqrt"])
def test_a_region_leaves_its_own_arithmetic_alone(allowed):
    eager, input = nn.Sequential(nn.BatchNorm1d(3)), torch.randn(8, 3, requires_grad=True)
    results, weights = [], torch.randn(8, 3)
    for model in mixprec.compile(copy.deepcopy(eager)), eager:
        with mixprec.autocast("bf16", allow=[allowed]):
            output = call_whole(model, input)
            results.append((output, torch.autograd.grad(output, input, weights)))
    torch.testing.assert_close(*results)


def test_a_transposed_input_gets_stocks_strides():
    eager, input = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(3, 7, 4).mT
    output = call_whole(mixprec.compile(copy.deepcopy(eager)), input)
    torch.testing.assert_close(output, eager(input), check_stride=True)


def test_a_constant_channel_becomes_zero():
    model = mixprec.compile(nn.Sequential(nn.BatchNorm1d(2)))
    assert not call_whole(model, torch.full((5, 2, 3000), 100.1)).any()


def test_one_value_for_each_channel_is_refused():
    norm = nn.BatchNorm1d(3)
    model = mixprec.compile(Wrapped(norm, norm))
    model(torch.randn(4, 3))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(torch.randn(1, 3))
