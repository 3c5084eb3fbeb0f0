import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from layers.common import E5M2, HISTORY, PRECISIONS, rounded, to_fp8
from support.contract import relative_error
from support.same import assert_same

NAMES = [f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)]


def image(name, channels=4, side=5):
    return torch.randn(2, channels, *[side] * int(name[-2]))


def reference(stock, x, precision):
    """A float64 copy of the layer, and its input, with both operands rounded."""
    layer = copy.deepcopy(stock).double()
    layer.weight.data = rounded(stock.weight, precision)
    return layer, rounded(x, precision).requires_grad_()


@st.composite
def layers(draw):
    name, groups = draw(st.sampled_from(NAMES)), draw(st.integers(1, 2))

    def sizes(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(int(name[-2])))

    options = {"stride": sizes(1, 2), "padding": sizes(0, 2), "dilation": sizes(1, 2)}
    if "Transpose" in name:
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in options["stride"])
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        if word := draw(st.sampled_from([None, "same", "valid"])):
            options |= {"padding": word, "stride": 1}
    torch.manual_seed(draw(st.integers(0, 9)))
    layer = getattr(nn, name)(4, 6, sizes(1, 3), groups=groups, **options)
    x = image(name, side=6)
    return layer, x[0] if draw(st.booleans()) else x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("precision", PRECISIONS)
@given(layers())
def test_every_option_matches_float64(precision, case):
    stock, x = case
    layer, x = mixprec.convert(copy.deepcopy(stock), precision), x.clone().requires_grad_()
    exact_layer, exact_x = reference(stock, x, precision)
    output, expected = layer(x), exact_layer(exact_x)
    assert (output.shape, output.dtype) == (expected.shape, torch.float32)
    assert relative_error(output, expected) < 1e-3

    gradient = torch.randn_like(output)
    output.backward(gradient)
    expected.backward(
        to_fp8(gradient, E5M2) if precision == "fp8" else rounded(gradient, precision)
    )
    assert relative_error(x.grad, exact_x.grad) < 1e-3
    assert relative_error(layer.weight.grad, exact_layer.weight.grad) < 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_built_converted_and_lazy_layers_agree(name):
    built = getattr(mixprec.nn, name)(4, 6, 3, 2, 1, precision="fp8")
    lazy = mixprec.convert(getattr(nn, "Lazy" + name)(6, 3, 2, 1), "fp8")
    lazy.load_state_dict(built.state_dict())
    x = image(name)
    assert_same([lazy(x), lazy(x)], [built(x)] * 2)
    assert type(lazy) is type(built)
    assert "precision=fp8" in repr(built)
    assert type(mixprec.revert(built)) is getattr(nn, name)
    with pytest.raises(TypeError, match="dtype must be"):
        getattr(mixprec.nn, name)(4, 6, 3, dtype=torch.float64)


def test_output_size():
    stock, x = nn.ConvTranspose2d(4, 3, 3, stride=3), image("2d")
    layer = mixprec.convert(copy.deepcopy(stock), "bf16")
    exact_layer, exact_x = reference(stock, x, "bf16")
    assert relative_error(layer(x, output_size=[16, 17]), exact_layer(exact_x, [16, 17])) < 1e-3
    assert 0 < mixprec.report(layer, x, output_size=[16, 17])[""].error < 1e-2
    with pytest.raises(ValueError, match="valid sizes range"):
        layer(x, [16, 18])


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last])
def test_memory_format_is_stock(kind, weight_format, input_format):
    layer = kind(4, 6, 3).to(memory_format=weight_format)
    x = image("2d").contiguous(memory_format=input_format)
    strides = layer(x).stride()
    assert mixprec.convert(layer, "bf16")(x).stride() == strides


def test_parametrized_weight():
    stock, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), image("1d")
    expected = torch.conv1d(rounded(x, "fp8"), rounded(stock.weight, "fp8"), stock.bias.double())
    layer = mixprec.convert(stock, "fp8")
    assert relative_error(layer(x), expected) < 1e-3
    layer(x).square().sum().backward()
    assert all(p.grad.any() for p in layer.parameters())
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is mixprec.nn.Conv1d


def test_a_subclass_with_its_own_product_is_skipped():
    class Standardised(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean(), bias)

    model = mixprec.convert(nn.Sequential(Standardised(1, 1, 3), nn.Conv2d(1, 1, 3)), "bf16")
    assert [type(layer) for layer in model] == [Standardised, mixprec.nn.Conv2d]
    assert mixprec.report(model)["0"].skipped == "Standardised overrides _conv_forward"


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_delayed_scaling_uses_the_earlier_step(kind):
    stock, x = kind(4, 6, 3), image("2d")
    layer = mixprec.convert(copy.deepcopy(stock), "fp8", mixprec.DelayedScaling(amax_history_len=2))
    (layer(x) * 3).sum().backward()
    mixprec.update_scales(layer)
    amax = torch.stack([x.abs().max(), stock.weight.abs().max(), torch.tensor(3.0)])
    assert_same(layer.state_dict()[HISTORY][:, 1], amax)
    exact_layer, _ = reference(stock, x, "fp8")
    assert (
        relative_error(layer(2 * x), exact_layer(to_fp8(2 * x, scale=amax[0].item() / 448))) < 1e-3
    )


def test_report_says_that_block_scaling_does_not_apply():
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.Linear(3, 2))
    mixprec.convert(model, "fp8", mixprec.BlockScaling())
    for inputs in ((), (image("1d"),)):
        convolution, linear = mixprec.report(model, *inputs)
        assert "one scale per tensor" in convolution.note
        assert linear.note is None
    assert convolution.kernel
    assert 1e-3 < convolution.error < 0.1
    assert convolution.saved_input_bytes == 2 * 4 * 5


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3, 5, 5), "channels"), ((2, 4, 2, 5), "(?i)kernel"), ((4, 5), "input")],
)
def test_impossible_input(shape, message):
    with pytest.raises(RuntimeError, match=message):
        mixprec.nn.Conv2d(4, 6, 3)(torch.zeros(shape))
