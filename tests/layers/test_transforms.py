"""Converted layers under batched gradients, empty maps and lazy views."""

import copy

import pytest
import torch
from torch import nn

import mixprec

KINDS = {
    "linear": (lambda: nn.Linear(4, 5), None),
    "blocks": (lambda: nn.Linear(4, 5), mixprec.BlockScaling()),
    "convolution": (lambda: nn.Conv2d(3, 2, 2), None),
    "channels last": (lambda: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), None),
}


def small_integers(*shape):
    return torch.randint(-3, 4, shape).float()


@pytest.fixture(params=KINDS)
def layers(request):
    """A converted layer and its stock twin, which agree exactly on small integers."""
    make, recipe = KINDS[request.param]
    stock = make()
    for parameter in stock.parameters():
        parameter.data.copy_(small_integers(*parameter.shape))
    return mixprec.convert(copy.deepcopy(stock), "fp8" if recipe else "bf16", recipe), stock


def assert_agree(function, layers):
    torch.testing.assert_close(*map(function, layers), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vectorised_jacobian(layers, dtype):
    x = small_integers(2, 3, 3, 4).to(dtype)
    assert_agree(
        lambda layer: torch.autograd.functional.jacobian(layer.to(dtype), x, vectorize=True), layers
    )


def test_map_over_an_empty_batch(layers):
    x = small_integers(0, 2, 3, 3, 4)
    layer, stock = layers
    assert torch.vmap(layer)(x).shape == (0, *stock(small_integers(2, 3, 3, 4)).shape)


def test_lazily_negated_bias(layers):
    x = small_integers(2, 3, 3, 4)
    assert_agree(
        lambda layer: torch.func.functional_call(layer, {"bias": layer.bias._neg_view()}, x), layers
    )
