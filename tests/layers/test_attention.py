import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mixprec
from layers.common import PRECISIONS, rounded
from support.contract import relative_error
from support.same import assert_same

WIDTH, HEADS = 12, 2
LONG = 9  # More queries than GEMV takes.
RECIPE = mixprec.DelayedScaling(amax_history_len=2)


def pair(precision="fp16", recipe=None, **options):
    stock = nn.MultiheadAttention(WIDTH, HEADS, **options)
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.2)
    return mixprec.convert(copy.deepcopy(stock), precision, recipe), stock


def sequence(length=5, batch=3):
    return torch.randn(length, batch, WIDTH)


@st.composite
def calls(draw):
    def flag():
        return draw(st.booleans())

    def mask(*shape):
        hidden = torch.rand(shape) < 0.3
        hidden[..., 0] = False
        return hidden if boolean else torch.randn(shape).masked_fill(hidden, -torch.inf)

    torch.manual_seed(draw(st.integers(0, 9)))
    options = {name: flag() for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    options["dropout"] = draw(st.sampled_from([0.0, 0.25]))
    shared = draw(st.sampled_from(["all", "key and value", "none", "own widths"]))
    if shared == "own widths":
        options |= {"kdim": 5, "vdim": 7}
    batch, boolean = draw(st.sampled_from([(), (1,), (3,)])), flag()
    queries = draw(st.sampled_from([2, 4, LONG]))
    keys = queries if shared == "all" else queries + 2

    def tensor(length, width):
        return torch.randn(
            *((*batch, length) if options["batch_first"] else (length, *batch)), width
        )

    query = tensor(queries, WIDTH)
    key = query if shared == "all" else tensor(keys, options.get("kdim", WIDTH))
    value = key if shared in ("all", "key and value") else tensor(keys, options.get("vdim", WIDTH))
    arguments = {"need_weights": flag(), "average_attn_weights": flag()}
    if flag():
        arguments["key_padding_mask"] = mask(*batch, keys)
    kind = draw(st.sampled_from([None, "shared", "per head", "causal"]))
    if kind is not None:
        heads = [HEADS * (batch or (1,))[0]] if kind == "per head" else []
        # The hint comes with a mask that is not causal, to show which of the two is used.
        arguments |= {"attn_mask": mask(*heads, queries, keys), "is_causal": kind == "causal"}
    return options, flag(), (query, key, value), arguments


def run(layer, inputs, arguments):
    leaves = {id(x): x.clone().requires_grad_() for x in inputs}
    torch.manual_seed(1)
    output, weights = layer(*(leaves[id(x)] for x in inputs), **arguments)
    loss = output.square().sum() + (0 if weights is None else weights.square().sum())
    gradients = torch.autograd.grad(loss, [*leaves.values(), *layer.parameters()])
    return output, weights, torch.cat([gradient.flatten() for gradient in gradients])


@settings(max_examples=150)
@given(calls())
def test_every_option_matches_stock(case):
    options, training, inputs, arguments = case
    ours, stock = (run(layer.train(training), inputs, arguments) for layer in pair(**options))
    assert ours[0].is_contiguous() == stock[0].is_contiguous()
    for actual, expected in zip(ours, stock, strict=True):
        if expected is None:
            assert actual is None
        else:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert relative_error(actual, expected) < 3e-3


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("training", [False, True])
def test_each_product_is_rounded_as_documented(precision, training):
    layer, stock = pair(precision, batch_first=True)
    x, inner = sequence(), "fp16" if precision == "fp16" else "bf16"

    def project(input, weight, bias):
        return rounded(input, precision) @ rounded(weight, precision).T + bias

    q, k, v = (
        project(x, weight, bias).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for weight, bias in zip(
            stock.in_proj_weight.chunk(3), stock.in_proj_bias.chunk(3), strict=True
        )
    )
    weights = (rounded(q / (WIDTH / HEADS) ** 0.5, inner) @ rounded(k, inner).mT).softmax(-1)
    attended = (rounded(weights, inner) @ rounded(v, inner)).transpose(1, 2).flatten(2)
    expected = project(attended, stock.out_proj.weight, stock.out_proj.bias)
    with torch.no_grad(), mixprec.exact():
        output, actual_weights = layer.train(training)(x, x, x, average_attn_weights=False)
        plain = stock.train(training)(x, x, x)[0]
    assert relative_error(actual_weights, weights) < 1e-5
    assert relative_error(output, expected) < 0.1 * relative_error(output, plain)
    assert output.stride() == plain.stride()


@pytest.mark.parametrize("length", [4, LONG])
@pytest.mark.parametrize("need_weights", [False, True])
def test_fully_masked_queries_behave_as_in_stock(length, need_weights):
    x, mask = sequence(length), torch.zeros(length, length, dtype=torch.bool)
    mask[1] = True
    arguments = {"attn_mask": mask, "need_weights": need_weights}
    ours, stock = (run(layer, (x, x, x), arguments) for layer in pair())
    assert ours[0][1].isnan().all() == need_weights
    torch.testing.assert_close(ours[:2], stock[:2], atol=5e-3, rtol=0, equal_nan=True)
    assert ours[2].isfinite().all() == stock[2].isfinite().all()


@pytest.mark.parametrize("length", [4, LONG])
def test_a_learned_mask_gets_its_gradient(length):
    x, mask = sequence(length), torch.randn(length, length, requires_grad=True)
    outputs = [layer(x, x, x, attn_mask=mask, need_weights=False)[0] for layer in pair()]
    assert relative_error(*(torch.autograd.grad(y.square().sum(), mask)[0] for y in outputs)) < 1e-2


@pytest.mark.parametrize(
    "change",
    [
        {"query": torch.zeros(WIDTH)},
        {"query": torch.zeros(5, 3, 7)},
        {"key": torch.zeros(5, WIDTH)},
        {"value": torch.zeros(4, 3, WIDTH)},
        {"key": torch.zeros(5, 1, WIDTH), "value": torch.zeros(5, 1, WIDTH)},
        {"attn_mask": torch.zeros(1, 5)},
        {"attn_mask": torch.zeros(3, 5, 5)},
        {"attn_mask": torch.zeros(3, HEADS, 5, 5)},
        {"attn_mask": torch.zeros(5, 5, dtype=torch.int64)},
        {"key_padding_mask": torch.zeros(5, 3)},
        {"key_padding_mask": torch.zeros(5)},
        {"key_padding_mask": torch.zeros(3, 5, dtype=torch.uint8)},
        {"is_causal": True},
    ],
)
def test_errors_are_stock(change):
    layer, stock = pair()
    arguments = dict.fromkeys(("query", "key", "value"), sequence()) | change
    with pytest.raises((AssertionError, RuntimeError)) as expected:
        stock(**arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        layer(**arguments)


def test_queries_keys_and_values_have_their_own_scales():
    layer, stock = pair("fp8", RECIPE, bias=False)
    inputs = (sequence() * 1e4, sequence() * 1e-4, sequence())
    layer(*inputs)[0].sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0).step()
    state = layer.state_dict()
    for name, x, weight in zip("qkv", inputs, stock.in_proj_weight.chunk(3), strict=True):
        newest = state[f"{name}_proj_amax_history_v1"][:, 1]
        assert newest[:2].tolist() == [x.abs().max(), weight.abs().max()]
        assert newest[2] > 0
    assert relative_error(layer(*inputs)[0], stock(*inputs)[0]) < 0.15


def test_out_proj_can_be_left_out_but_not_converted_alone():
    stock, x = nn.MultiheadAttention(WIDTH, HEADS), sequence()
    layer = mixprec.convert(copy.deepcopy(stock), "fp8", exclude="out_proj")
    assert [row.precision for row in mixprec.report(layer, x, x, x)] == ["fp8", "stock"]
    with pytest.warns(UserWarning, match="no layer"):
        mixprec.convert(stock, "fp8", include=nn.Linear)
    assert "never calls it" in mixprec.report(stock)["out_proj"].skipped


def test_an_out_proj_that_stock_would_ignore_is_an_obstacle():
    model = nn.Sequential(nn.MultiheadAttention(WIDTH, HEADS), nn.Linear(2, 2))
    model[0].out_proj.forward = torch.zeros_like
    assert "out_proj" in mixprec.report(mixprec.convert(model, "bf16"))["0"].skipped


def test_built_directly():
    converted, stock = pair("fp8", kdim=5)
    built = mixprec.nn.MultiheadAttention(WIDTH, HEADS, kdim=5, precision="fp8")
    built.load_state_dict(stock.state_dict())
    inputs = (sequence(), torch.randn(5, 3, 5), sequence())
    assert_same(built(*inputs), converted(*inputs))
    assert list(map(type, mixprec.revert(built).modules())) == list(map(type, stock.modules()))


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Zeroing(nn.Linear):
    def forward(self, input):
        return torch.zeros_like(input)


@pytest.mark.parametrize("kind", [nn.Linear, Doubling, Zeroing])
def test_built_directly_with_the_out_proj_of_another_base_class(kind):
    class Other(nn.MultiheadAttention):
        def __init__(self, *args):
            super().__init__(*args)
            self.out_proj = kind(WIDTH, WIDTH)

    class Both(mixprec.nn.MultiheadAttention, Other):
        pass

    (converted, stock), built, x = pair("fp8"), Both(WIDTH, HEADS, precision="fp8"), sequence()
    built.load_state_dict(stock.state_dict())
    for layer in (built, copy.deepcopy(built)):
        assert_same(layer(x, x, x), converted(x, x, x))
    assert built.out_proj(x).shape == x.shape
    assert type(mixprec.revert(built).out_proj) is kind


def test_no_scores_are_stored():
    x, sizes = sequence(100, batch=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: x):
        pair("bf16")[0](x, x, x, need_weights=False)
    assert max(sizes) < 100 * 100


def test_report_says_how_the_products_ran():
    layer, stock = pair("fp8", dropout=0.5)
    short = sequence()
    attention, out_proj = mixprec.report(layer, short, short, short)
    assert attention.note == "attention products in bf16"
    assert 1e-3 < attention.error < 0.15
    total = attention.parameter_bytes + out_proj.parameter_bytes
    assert total == 4 * sum(p.numel() for p in stock.parameters())
    fused = mixprec.report(layer.eval(), short, short, short, need_weights=False)[""]
    assert fused.note == attention.note and 1e-3 < fused.error < 0.15


@pytest.mark.parametrize("length", [4, LONG])
def test_a_16_bit_region_runs_no_stock_16_bit_product(length):
    layer, x = pair("fp8")[0], sequence(length)
    with torch.profiler.profile() as profile, mixprec.autocast("bf16"):
        output, _ = layer(x, x, x, need_weights=False)
    assert output.dtype == torch.bfloat16
    events = profile.profiler.kineto_results.events()
    names = [event.name() for event in events]
    assert "mp::_attention_forward" in names
    assert not any(re.match("aten::.*(mm|attention)", name) for name in names)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("average", [False, True])
def test_nested_input_as_an_encoder_passes_it(average):
    x = torch.nested.nested_tensor([torch.randn(2, WIDTH), torch.randn(4, WIDTH)])
    with torch.no_grad():
        ours, stock = (
            layer.eval()(x, x, x, average_attn_weights=average) for layer in pair(batch_first=True)
        )
    assert 0 < relative_error(torch.cat(ours[0].unbind()), torch.cat(stock[0].unbind())) < 3e-3
    assert relative_error(ours[1], stock[1]) < 3e-3


@pytest.mark.parametrize("training", [False, True])
def test_whole_transformer(training):
    stock = nn.Transformer(WIDTH, HEADS, 1, 1, 16, batch_first=True).train(training)
    model = mixprec.convert(copy.deepcopy(stock), "fp16")
    inputs = (torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH))
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    outputs = []
    for each in (model, stock):
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(each(*inputs, tgt_mask=mask))
    assert 0 < relative_error(*outputs) < 3e-3
    rows = mixprec.report(model, *inputs, tgt_mask=mask)
    assert [(row.precision, row.calls) for row in rows] == [("fp16", 1)] * 10
