"""Linear layers that train in int8, against the float64 product of their own rounded operands."""

import copy
import functools
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from mixprec._core.numerics import parse_numerics
from mixprec._ops import linear
from support.contract import relative_error
from support.training import saved_tensors

SIGNS = torch.tensor([-1.0 if 0x6B1D9C72 >> i & 1 else 1.0 for i in range(32)])
HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5)
SIZES = st.sampled_from([1, 3, 16, 33, 100, 520, 1030])


def rounded(matrix, by_pairs):
    """As docs/internals/numerics.md says. Sums of small integers are exact in any order."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % 512))
    blocks = ((padded.unflatten(1, (-1, 32)) * SIGNS) @ HADAMARD / 64).view(len(matrix), -1, 512)
    peak = blocks.abs().amax(-1, keepdim=True)
    if by_pairs:
        peak = peak.maximum((blocks[..., ::2] + blocks[..., 1::2]).abs().amax(-1, keepdim=True))
    step = (peak / (126 if by_pairs else 127)).clamp(min=2.0**-126)
    return ((blocks * (1 / step)).round().double() * step).flatten(1)


def product(a, b):
    return 128 * rounded(a, True) @ rounded(b, False).T


def passes(input, weight, bias, gradient, recipe=None):
    operands = [x.detach().requires_grad_() for x in (input, weight, bias)]
    output = linear(*operands, parse_numerics("int8", recipe), torch.float32)
    return output, *torch.autograd.grad(output, operands, gradient)


def integers(*shape):
    return torch.randint(-200, 201, shape).float()


@given(m=SIZES, k=SIZES, n=SIZES, transposed=st.booleans(), narrow=st.booleans())
def test_all_three_products_are_those_of_the_rounded_operands(backend, m, k, n, transposed, narrow):
    input, gradient, bias = integers(m, k), integers(m, n), integers(n)
    weight = integers(k, n).t() if transposed else integers(n, k)
    found = passes(input.bfloat16() if narrow else input, weight, bias, gradient)
    expected = (
        product(input, weight) + bias,
        product(gradient, weight.T),
        product(gradient.T, input.T),
        gradient.double().sum(0),
    )
    for each, wanted in zip(found, expected, strict=True):
        assert (each - wanted).norm() <= (3e-3 if each.itemsize == 2 else 1e-6) * (
            wanted.norm() + 1e4
        )


def test_the_bits_depend_on_neither_backend_nor_threads(set_threads):
    operands = torch.randn(600, 700), torch.randn(530, 700), torch.randn(530), torch.randn(600, 530)
    results = []
    try:
        for name, threads in itertools.product(mixprec.backends(), (1, 5)):
            mixprec.set_backend(name)
            set_threads(threads)
            results.append(passes(*operands))
    finally:
        mixprec.set_backend(None)
    assert all(all(map(torch.equal, result, results[0])) for result in results)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_a_recipe_keeps_any_product_in_bf16(flags):
    names = "bf16_forward", "bf16_input_gradient", "bf16_weight_gradient"
    recipe = mixprec.Int8Recipe(**dict(zip(names, flags, strict=True)))
    input, weight, gradient = integers(40, 50), integers(60, 50), integers(40, 60)
    with mixprec.exact():
        found = passes(input, weight, torch.zeros(60), gradient, recipe)
    pairs = (input, weight), (gradient, weight.T), (gradient.T, input.T)
    for each, (a, b), is_bf16 in zip(found, pairs, flags, strict=False):
        assert relative_error(each, (a @ b.T).double() if is_bf16 else product(a, b)) < 1e-6


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_outliers_and_magnitudes_do_less_harm_than_unrotated(magnitude):
    input, weight = torch.randn(64, 512) * magnitude, torch.randn(64, 512)
    input[:, 7] *= 100
    weight[:, 7] = 0
    input[3] *= 1e-4
    output = linear(input, weight, None, parse_numerics("int8", None), torch.float32)
    exact = input.double() @ weight.double().T
    step = input.double().abs().amax(1, keepdim=True) / 127
    plain = (input / step).round() * step @ weight.double().T
    errors = [((x - exact).norm(dim=1) / exact.norm(dim=1)).mean() for x in (output, plain)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_bad_value_spoils_its_own_row_and_column(backend, bad):
    input, gradient = torch.randn(2, 40, 600)
    input[3, 550] = gradient[5, 9] = bad
    output, of_input, of_weight, _ = passes(
        input, torch.randn(600, 600), torch.zeros(600), gradient
    )
    assert output.isnan().all(1).nonzero().tolist() == [[3]] and output.isnan().sum() == 600
    assert of_input[5].isnan().all() and of_input.isnan().sum() == 600
    assert of_weight[9].isnan().all() and of_weight[:, 550].isnan().all()


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty_operands(shape):
    m, k, n = shape
    output, *found = passes(torch.ones(m, k), torch.ones(n, k), torch.ones(n), torch.ones(m, n))
    assert (output == 1).all() and not found[0].any() and not found[1].any()


def test_the_input_is_kept_at_8_bits():
    layer, input = mixprec.nn.Linear(256, 8, precision="int8"), torch.randn(1024, 256)
    _, saved = saved_tensors(lambda: layer(input))
    assert sum(x.nbytes for x in saved) < 1.01 * input.numel()


@pytest.mark.parametrize("rows", [1, 8, 65])
def test_few_rows_take_no_more_than_in_stock(rows):
    layer, input = mixprec.nn.Linear(256, 8, precision="int8"), torch.randn(rows, 256)
    kept = sum(x.nbytes for x in saved_tensors(lambda: layer(input))[1] if x is not layer.weight)
    assert (
        kept == mixprec.report(nn.Sequential(layer), input)["0"].saved_input_bytes <= input.nbytes
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cancels", [False, True])
def test_a_weights_mean_adds_no_error(backend, transposed, dtype, cancels):
    weight = (torch.randn(1500, 70) + 30 * torch.randn(70)).to(dtype)
    weight = weight.t().contiguous().t() if transposed else weight
    gradient = torch.randn(40, 1500)
    gradient -= cancels * gradient.mean(1, keepdim=True)  # As a softmax's does.
    found = passes(torch.randn(40, 70, dtype=dtype), weight, torch.zeros(1500), gradient)[1]
    assert relative_error(found, gradient.double() @ weight.double()) < 0.015


def small_model():
    return nn.Sequential(nn.Linear(70, 90), nn.Tanh(), nn.Linear(90, 50))


def test_second_derivatives():
    stock, input = small_model(), torch.randn(530, 70, requires_grad=True)
    found = []
    for model in stock, mixprec.convert(copy.deepcopy(stock), torch.int8):
        first = torch.autograd.grad(model(input).square().sum(), model[2].weight, create_graph=True)
        found.append(torch.autograd.grad(first[0].square().sum(), model[0].weight)[0])
    assert relative_error(found[1], found[0].double()) < 0.05


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, _: reloaded(model),
        lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda model, input: torch.export.export(model, (input,)).module(),
    ],
)
def test_torchs_tools_take_it(tool):
    model, input = mixprec.convert(small_model(), "int8"), torch.randn(9, 70, requires_grad=True)
    results = []
    for each in model, tool(model, input):
        output = each(input)
        results.append((output, *torch.autograd.grad(output.sum(), [input, *each.parameters()])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_report_says_what_runs_in_bf16():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(64, 64))
    mixprec.convert(model, "int8", mixprec.Int8Recipe(bf16_input_gradient=True))
    report = mixprec.report(model, torch.randn(2, 4, 64))
    assert "runs in bf16" in report["0"].note and "bf16_input_gradient" in str(report)
    assert (report["0"].precision, report["0"].recipe) == ("bf16", None)
    assert report["1"].precision == "int8" and "i8" in report["1"].kernel
    assert 1e-3 < report["1"].error < 0.03


def test_attention_layers_train():
    stock, input = nn.TransformerEncoderLayer(64, 2, 64, 0.0), torch.randn(20, 3, 64)
    model, gradient = mixprec.convert(copy.deepcopy(stock), "int8"), torch.randn(20, 3, 64)
    for each in stock, model:
        each(input).backward(gradient)
    ours, exact = (x.self_attn.in_proj_weight.grad for x in (model, stock))
    assert 1e-3 < relative_error(ours, exact.double()) < 0.06


def test_a_frozen_layer_passes_its_gradient_through_the_unit(backend):
    model = mixprec.quantize(nn.Sequential(nn.Linear(128, 640)))
    input, gradient = torch.randn(50, 128, requires_grad=True), torch.randn(50, 640)
    exact = gradient.double() @ model[0].weight.dequantize().double()
    with mixprec._ops.recording() as products:
        assert relative_error(torch.autograd.grad(model(input), input, gradient)[0], exact) < 0.015
    assert "rotated" in products[-1].reason
    with mixprec.exact():
        output = model(input)
    assert relative_error(torch.autograd.grad(output, input, gradient)[0], exact) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_row_of_a_frozen_weight_does_not_swamp_the_others(dtype):
    layer, input = nn.Linear(70, 600), torch.randn(50, 70, dtype=dtype, requires_grad=True)
    gradient = torch.randn(50, 600, dtype=dtype)
    layer.weight.data[3] *= 1024
    layer.weight.data[5] = 0  # Its scale is 1.
    gradient[:, 3] /= 1024
    layer = mixprec.quantize(layer.to(dtype))
    exact = gradient.double() @ layer.weight.dequantize().double()
    assert relative_error(torch.autograd.grad(layer(input), input, gradient)[0], exact) < 0.015


@pytest.mark.parametrize(
    ("precision", "recipe"), [("int8", mixprec.CurrentScaling()), ("fp8", mixprec.Int8Recipe())]
)
def test_a_recipe_must_match_its_precision(precision, recipe):
    with pytest.raises(ValueError, match="go only with each other"):
        mixprec.convert(small_model(), precision, recipe)
