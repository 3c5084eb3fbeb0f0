import copy

import ml_dtypes
import numpy
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import mixprec
from support.contract import relative_error
from support.quantized import TOLERANCE, mlp, quantized_copy, tied_model, tokens

LAYERS = {
    "linear": (lambda: nn.Linear(33, 10), (2, 7, 33)),
    "no bias": (lambda: nn.Linear(70, 9, bias=False), (70,)),
    "Conv1D": (lambda: Conv1D(10, 33), (7, 33)),
    "conv1d": (lambda: nn.Conv1d(6, 8, 3, stride=2, dilation=2), (6, 15)),
    "conv2d": (lambda: nn.Conv2d(6, 8, 3, padding="same", groups=2), (2, 6, 7, 5)),
    "reflect": (lambda: nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), (2, 3, 7, 5)),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6), (2, 6, 7, 5)),
    "conv3d": (lambda: nn.Conv3d(3, 4, 2), (2, 3, 4, 4, 5)),
    "transposed1d": (lambda: nn.ConvTranspose1d(6, 4, 3, 2, 1, 1), (2, 6, 7)),
    "transposed2d": (lambda: nn.ConvTranspose2d(6, 4, 3, 2, groups=2), (2, 6, 4, 5)),
    "transposed3d": (lambda: nn.ConvTranspose3d(3, 4, 2), (2, 3, 3, 4, 5)),
}


@pytest.mark.parametrize("activations", ["dynamic", "per_row", "static", None])
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_lone_layer_is_close_to_stock_and_passes_gradients(kind, precision, activations):
    make, shape = LAYERS[kind]
    stock, x = make(), torch.randn(shape, requires_grad=True)
    layer = quantized_copy(stock, precision, activations, x)
    assert isinstance(layer, type(stock))
    output = layer(x)
    assert 0 < relative_error(output, stock(x)) < TOLERANCE[precision]

    decoded = mixprec.revert(copy.deepcopy(layer)).double()
    expected, gradient = decoded(x.double()), torch.randn_like(output)
    (slopes,) = torch.autograd.grad(expected, x, gradient)
    is_rounded = precision == "int8" and activations and kind in ("linear", "no bias", "Conv1D")
    limit = 0.02 if is_rounded else 1e-5
    assert relative_error(torch.autograd.grad(output, x, gradient)[0], slopes) < limit
    with mixprec.exact():
        assert relative_error(torch.autograd.grad(layer(x), x, gradient)[0], slopes) < 1e-5
    if activations is None:
        assert relative_error(output, expected) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "limit", "oracle"),
    [
        (torch.int8, 127, numpy.rint),
        (torch.float8_e4m3fn, 448, lambda x: x.astype(ml_dtypes.float8_e4m3fn)),
        (torch.float8_e5m2, 57344, lambda x: x.astype(ml_dtypes.float8_e5m2)),
    ],
)
def test_weights_are_rounded_with_a_scale_for_each_output(dtype, limit, oracle):
    layer = nn.Linear(40, 6)
    weight = layer.weight.detach().numpy().copy()
    state = mixprec.quantize(layer, dtype).state_dict()
    scales = abs(weight).max(1) / numpy.float32(limit)
    assert state["weight"].dtype == dtype
    assert numpy.array_equal(state["weight_scale"], scales)
    assert numpy.array_equal(
        state["weight"][..., 0].float(), oracle(weight / scales[:, None]).astype("f4")
    )


def test_the_default_survives_an_outlier_channel():
    stock, x = nn.Linear(512, 64, bias=False), torch.randn(16, 512)
    x[:, 3] = 100
    stock.weight.data[:, 3] = 0
    default, per_row = (
        relative_error(quantized_copy(stock, "int8", activations)(x), stock(x))
        for activations in ("dynamic", "per_row")
    )
    assert default < per_row / 3


@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_tied_head_survives_a_huge_input_on_a_constant_column(precision):
    stock = nn.ModuleList([nn.Embedding(300, 64), nn.Linear(64, 300)])
    stock[1].weight = stock[0].weight
    stock[0].weight.data[:, 5] = -3 + 0.01 * torch.randn(300)
    x = torch.randn(9, 64)
    x[:, 5] = 200
    model = quantized_copy(stock, precision)
    assert all(row.precision == "int8" and "either" in row.note for row in mixprec.report(model))
    expected = stock[1](x)
    # Against the spread of the logits, which is far smaller than their common part.
    assert (model[1](x) - expected).std() < TOLERANCE["int8"] * expected.std(1).mean()
    assert (model[1](x) - expected).mean().abs() < 0.1
    ids = torch.arange(300)
    assert relative_error(model[0](ids), stock[0](ids)) < TOLERANCE["int8"]
    assert torch.equal(model[0](ids), model[1].weight + 0)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_an_embedding_checks_its_indices_and_keeps_its_padding_zero(precision):
    layer = mixprec.quantize(nn.Embedding(9, 8, padding_idx=2), precision)
    assert not layer(torch.tensor(2)).any()
    assert layer(torch.zeros(0, 3, dtype=torch.int32)).shape == (0, 3, 8)
    for index in (-1, 9):
        with pytest.raises(IndexError):
            layer(torch.tensor([index]))


def test_empty_strided_and_wrong_inputs():
    for layer in (mixprec.quantize(nn.Linear(32, 50)), mixprec.quantize(tied_model())[4]):
        assert layer(torch.zeros(0, 32)).shape == (0, 50)
        x = torch.randn(64, 5).t()[:, ::2]
        assert torch.allclose(layer(x), layer(x.contiguous()), atol=1e-5)
        with pytest.raises(RuntimeError, match="does not match"):
            layer(torch.randn(2, 1))
        with pytest.raises(TypeError, match="dtype"):
            layer(torch.ones(2, 32, dtype=torch.int64))


@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_nan_in_a_weight_stays_visible_and_in_its_row(precision):
    model = tied_model()
    model[0].weight.data[7, 3] = torch.nan
    finite = mixprec.quantize(model, precision)[4](torch.randn(32)).isfinite()
    assert finite.tolist() == [row != 7 for row in range(50)]


@pytest.mark.parametrize("precision", TOLERANCE)
def test_frozen_weights_come_before_regions_and_convert(precision):
    model, x = mixprec.quantize(tied_model(), precision), torch.randn(4, 32)
    for layer in model[3:]:
        expected = layer(x)
        with pytest.warns(UserWarning, match="no layer"):
            mixprec.convert(layer, "bf16")
        for context in (mixprec.autocast("fp8"), mixprec.autocast(enabled=False)):
            with context:
                assert torch.equal(layer(x), expected)
        with mixprec.accelerate():
            assert torch.equal(layer(x), expected)
        for context in (mixprec.autocast("bf16", level="O2"), torch.autocast("cpu")):
            with context:
                output = layer(x)
                assert model[0](tokens()).dtype == torch.float32
            assert torch.equal(output, expected.bfloat16())
        assert layer(x.half()).dtype == torch.float16


def test_a_converted_model_can_be_quantized():
    stock, x = mlp(), torch.randn(4, 33)
    model = mixprec.convert(copy.deepcopy(stock), "fp8", mixprec.DelayedScaling())
    mixprec.quantize(model)
    assert model.state_dict().keys() == quantized_copy(stock).state_dict().keys()
    assert torch.equal(model(x), quantized_copy(stock)(x))


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("widths", [(32, 32, 32), (32, 20, 12)])
def test_attention(precision, widths):
    stock = nn.MultiheadAttention(32, 4, kdim=widths[1], vdim=widths[2], batch_first=True).eval()
    layer = quantized_copy(stock, precision)
    assert all(x.element_size() == 1 for x in layer.state_dict().values() if x.dim() > 1)
    inputs = [torch.randn(2, 6, width) for width in widths]
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)
    for arguments in [inputs] + [inputs[:1] * 3] * (len(set(widths)) == 1):
        results = layer(*arguments, attn_mask=mask), stock(*arguments, attn_mask=mask)
        for ours, expected in zip(*results, strict=True):
            assert 0 < relative_error(ours, expected) < 1.5 * TOLERANCE[precision]


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.filterwarnings("ignore:.*nested tensors", "error:.*stay dynamic")
def test_an_encoder_does_not_take_its_fused_path(activations):
    block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    stock, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 6, 32)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.no_grad():
        model = quantized_copy(stock, "int8", activations, x, None, padding)
        inference = model(x, None, padding)
    assert relative_error(inference, model.train()(x, None, padding)) < 2e-3
    assert 1e-4 < relative_error(inference[0], stock(x, None, padding)[0]) < 0.03
    assert all(row.precision == "int8" and row.calls for row in mixprec.report(model.eval(), x))
    assert mixprec.revert(model).use_nested_tensor
