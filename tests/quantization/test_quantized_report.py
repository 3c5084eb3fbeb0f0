import pytest
import torch
from torch import nn

import mixprec
from support.contract import relative_error
from support.quantized import TOLERANCE, quantized_copy, tied_model, tokens


@pytest.mark.parametrize("activations", ["dynamic", "static", None])
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(64, 48), (32, 64)), (lambda: nn.Conv2d(8, 24, 3), (2, 8, 8, 8))],
)
def test_the_error_is_that_against_the_original_layer(make, shape, precision, activations):
    stock, x = make(), torch.randn(shape)
    layer = quantized_copy(stock, precision, activations, x)
    row = mixprec.report(layer, x)[""]
    assert row.error == pytest.approx(relative_error(layer(x), stock(x)), rel=0.2)
    assert (row.precision, row.calls, row.skipped) == (precision, 1, None)
    assert row.parameter_bytes == stock.weight.numel() + 8 * len(stock.weight)


@pytest.mark.filterwarnings("ignore:the model is no language model")
@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_it_lists_the_operators_of_an_exported_model(precision):
    model, x = mixprec.quantize(nn.Linear(128, 128), precision), torch.randn(3, 128)
    (op,) = mixprec.report(torch.export.export(model, (x,)).module(), x).ops
    assert (op.name, op.precision) == ("frozen", precision)


def test_it_says_how_each_input_is_rounded():
    model = quantized_copy(tied_model().bfloat16(), "int8", "static", tokens())
    report = mixprec.report(model, tokens())
    assert "weights only" in report["0"].note
    assert "static" in report["1"].note and "zero point" not in report["1"].note
    assert "zero point 0" in report["3"].note
    assert "16 bits for outliers; a tied head" in report["4"].note
    assert all(0 < row.error < 0.03 for row in report)
    assert "4 of 4 layers in low precision" in str(report)


def test_it_says_why_a_convolution_runs_weights_only():
    model = mixprec.quantize(
        nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 4, 3))
    )
    depthwise, transposed = mixprec.report(model)
    assert "weights only: a depthwise" in depthwise.note
    assert "weights only: transposed" in transposed.note
