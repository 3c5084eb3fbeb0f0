"""Traced and exported layers take other shapes, and keep their gradients."""

import pytest
import torch
from torch import nn

import mixprec
from support.same import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

# Inputs have four channels and four columns, and any batch size and height.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 5), None),
    "blocks": (lambda: nn.Linear(4, 5), mixprec.BlockScaling.mxfp8()),
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2), None),
    "same": (lambda: nn.Conv2d(4, 4, 3, padding="same", groups=4), None),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 3, 2, output_padding=(1, 0)), None),
}


class Model(nn.Sequential):
    # The guards of a strict export fail in torch 2.9 if an argument is named `input`.
    def forward(self, x):
        return self[0](x)


def export(model, example, strict=False):
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict).module()


def export_strictly(model, example):
    return export(model, example, strict=True)


@pytest.mark.parametrize("record", [torch.jit.trace, export, export_strictly])
@pytest.mark.parametrize("kind", LAYERS)
def test_agrees_with_eager_on_another_shape(kind, record):
    make, recipe = LAYERS[kind]
    model = mixprec.convert(Model(make()), "fp8", recipe)
    recorded = record(model, torch.randn(2, 4, 7, 4))
    x = torch.randn(3, 4, 10, 4, requires_grad=True)

    def results(module):
        y = module(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    assert_same(results(recorded), results(model))
