import pytest
import torch
from torch.func import grad, jacrev, vmap

import mixprec  # noqa: F401
from support.contract import relative_error

OPERATORS = {
    "linear": (torch.nn.functional.linear, (3, 6), (4, 6)),
    "matmul": (torch.matmul, (2, 3, 6), (2, 6, 4)),
    "conv2d": (torch.conv2d, (2, 2, 3, 3), (3, 2, 2, 2)),
}


def batched(function, x, w):
    y = function(x, w)
    rows = torch.eye(y.numel(), dtype=y.dtype).view(-1, *y.shape)
    return torch.autograd.grad(y, (x, w), rows, is_grads_batched=True)


def mapped_backward(function, x, w):
    y = function(x, w)
    rows = torch.eye(y.numel(), dtype=y.dtype).view(-1, *y.shape)
    return vmap(lambda row: torch.autograd.grad(y, (x, w), row, retain_graph=True))(rows)


def per_sample(function, x, w):
    gradient = grad(lambda x, w: function(x, w).square().sum(), (0, 1))
    return vmap(gradient, (0, None))(torch.stack([x, 100 * x]), w)


def hessian(function, x, w):
    blocks = torch.autograd.functional.hessian(
        lambda x, w: function(x, w).square().sum(), (x, w), vectorize=True
    )
    return [*blocks[0], *blocks[1]]


def jacobian(function, x, w):
    return jacrev(function, (0, 1))(x, w)


@pytest.mark.parametrize("way", [batched, mapped_backward, per_sample, hessian, jacobian])
@pytest.mark.parametrize("precision, tolerance", [("bf16", 0.01), ("fp8", 0.15)])
@pytest.mark.parametrize("name", OPERATORS)
def test_against_float64(name, precision, tolerance, way):
    stock, *shapes = OPERATORS[name]
    x, w = (torch.randn(shape, requires_grad=True) for shape in shapes)
    results = way(getattr(torch.ops.mp, f"{precision}_{name}"), x, w)
    for ours, expected in zip(results, way(stock, x.double(), w.double()), strict=True):
        assert ours.shape == expected.shape
        assert relative_error(ours, expected) < tolerance
