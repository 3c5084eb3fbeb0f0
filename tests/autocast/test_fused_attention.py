"""Attention in regions and under ``accelerate``, against float64 on the rounded operands."""

import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mixprec
from mixprec._core.recording import recording
from support.compiled import Wrapped, compiled, run_fused
from support.contract import relative_error

sdpa = F.scaled_dot_product_attention


def exact(query, key, value, attn_mask=None, **options):
    mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return sdpa(query.double(), key.double(), value.double(), mask, **options)


def head(*sizes):
    return torch.randn(sizes).bfloat16().float().requires_grad_()


def with_gradients(output, heads):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return output, *torch.autograd.grad((output * weights).sum(), heads)


def assert_near(found, expected, limit=0.015):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= limit * theirs.norm() + 0.01 * math.sqrt(theirs.numel())


@st.composite
def calls(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    torch.manual_seed(draw(st.integers(0, 99)))
    outer = one_of((), (4,), (2, 4), (2, 4), (1, 6), (2, 3, 4))
    queries, keys, features = one_of(1, 3, 20), one_of(2, 7, 300), one_of(1, 8, 33)
    gqa = bool(outer) and one_of(False, True)

    def shared():
        sizes = [one_of(size, size, 1) for size in outer]
        if gqa:
            return *sizes[:-1], one_of(1, 2)
        return sizes[one_of(0, 0, 1) :]

    first = shared()
    heads = [
        head(*outer, queries, features),
        head(*first, keys, features),
        head(*one_of(first, first, shared()), keys, one_of(features, features, 5)),
    ]
    options = {"enable_gqa": gqa, "scale": one_of(None, 0.3)}
    kind = one_of(None, "causal", "bool", "float")
    sizes = [one_of(size, 1) for size in (*outer, queries)][one_of(0, len(outer)) :]
    scores = torch.randn(*sizes, keys)
    if scores.shape[-2] > 1:
        scores[..., 1, :] = -math.inf
    options["attn_mask"] = {"bool": scores > -0.5, "float": scores}.get(kind)
    return heads, options | {"is_causal": kind == "causal"}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(calls())
def test_a_region_agrees_with_float64(call):
    heads, options = call
    with mixprec.autocast("bf16"), recording() as products:
        output = sdpa(*heads, **options)
    assert [product.reason for product in products] == ["attention, block by block"]
    assert output.dtype == torch.bfloat16
    assert_near(with_gradients(output, heads), with_gradients(exact(*heads, **options), heads))


@pytest.mark.parametrize("shared", [4, 2])
@pytest.mark.parametrize("mask", [None, (7, 9), (2, 1, 1, 9)])
def test_accelerate_runs_the_same_kernel(shared, mask):
    heads = [head(2, 4, 7, 16), head(2, shared, 9, 16), head(2, shared, 9, 16)]
    mask = mask and torch.randn(mask).bfloat16()
    with mixprec.accelerate(force=True):
        with recording() as products:
            output = sdpa(*(x.bfloat16() for x in heads), mask, enable_gqa=True)
        found = with_gradients(output, heads)
    assert [product.reason for product in products] == ["attention, block by block"]
    assert_near(found, with_gradients(exact(*heads, mask, enable_gqa=True), heads))


def in_region(*heads):
    with mixprec.autocast("bf16"):
        return sdpa(*heads, is_causal=True, enable_gqa=True).float()


def exact_causal(*heads):
    return exact(*heads, is_causal=True, enable_gqa=True)


def grouped():
    return [head(2, 4, 12, 8), head(2, 2, 12, 8), head(2, 2, 12, 8)]


@pytest.mark.parametrize("is_one_tensor", [False, True])
def test_the_gradient_has_a_gradient(is_one_tensor):
    heads, found = grouped()[:1] * 3 if is_one_tensor else grouped(), []
    for function in in_region, exact_causal:
        first = torch.autograd.grad(function(*heads).square().sum(), heads, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), heads))
    assert_near(*found, 0.03)


@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_that_is_hidden_by_a_large_number_has_its_gradient(hidden):
    heads, mask = grouped(), torch.zeros(12, 12)
    mask[:3] = hidden
    with mixprec.autocast("bf16"):
        output = sdpa(*heads, mask, enable_gqa=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = sdpa(*heads, mask, enable_gqa=True)  # In float64 the scores would still count.
    assert_near(with_gradients(output, heads), with_gradients(expected, heads))


def test_keys_and_values_with_a_mean_spoil_no_gradient():
    heads = [
        (torch.randn(1, 2, 512, 32) + at).bfloat16().float().requires_grad_() for at in (0, 3, 3)
    ]
    found, expected = (with_gradients(each(*heads), heads) for each in (in_region, exact_causal))
    assert all(relative_error(a, b.double()) < 0.02 for a, b in zip(found, expected, strict=True))


def test_the_result_and_the_mask_may_be_edited_before_the_backward_pass():
    heads = grouped()
    with torch.inference_mode():
        mask = torch.rand(12, 12) < 0.7
    expected = with_gradients(2 * exact(*heads, mask.clone(), enable_gqa=True), heads)
    with mixprec.autocast("bf16"), torch.autograd.graph.save_on_cpu():
        output = sdpa(*heads, mask, enable_gqa=True).mul_(2)
    with torch.inference_mode():
        mask.logical_not_()
    assert_near(with_gradients(output, heads), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("batch", [1, 2])
def test_the_result_has_stocks_strides(order, batch):
    stored = torch.randn(*((batch, 3, 5)[dim] for dim in order), 8).bfloat16()
    query = stored.permute(*map(order.index, range(3)), 3).expand(2, -1, -1, -1)
    key = torch.randn(2, 3, 7, 8).bfloat16()
    expected = sdpa(query, key, key).stride()
    for make in lambda: mixprec.autocast("bf16"), lambda: mixprec.accelerate(force=True):
        with make():
            assert sdpa(query, key, key).stride() == expected


@pytest.mark.parametrize(
    ("mask", "causal", "format", "words"),
    [
        (torch.zeros(1, 1, 12, 12, device="meta"), False, torch.bfloat16, "mask is on device meta"),
        (torch.zeros(1, 1, 12, 12).long(), False, torch.bfloat16, "mask's dtype"),
        (torch.zeros(1, 1, 12, 12), True, torch.bfloat16, "not both"),
        (torch.zeros(1, 1, 12, 13), False, torch.bfloat16, "size"),
        (None, False, torch.int8, "format must be"),
    ],
)
def test_the_operator_refuses(mask, causal, format, words):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        torch.ops.mp._attention(*grouped(), mask, None, causal, format, torch.float32)


def test_a_tangent_of_the_gradient_is_refused():
    output = in_region(*(heads := grouped()))
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        gradient = torch.autograd.forward_ad.make_dual(*torch.ones(2, *output.shape))
        torch.autograd.grad(output, heads, gradient)


def test_a_large_feature_of_the_values_spoils_no_gradient():
    heads = [head(1, 2, 300, 64) for _ in range(3)]
    heads[2].detach()[..., 0] = 3008
    gradient = torch.randn(1, 2, 300, 64).bfloat16().float()
    found, expected = (
        torch.autograd.grad(f(*heads), heads, gradient) for f in (in_region, exact_causal)
    )
    assert all(relative_error(a, b.double()) < 0.01 for a, b in zip(found, expected, strict=True))


def test_torch_func_takes_it_step_by_step():
    heads, found = tuple(x.detach() for x in grouped()), []
    for function in in_region, exact_causal:
        found.append(torch.func.jvp(function, heads, heads))
    assert_near(*found)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["export", "trace", "compile"])
def test_a_recorded_layer_still_trains(tool):
    layer = mixprec.convert(torch.nn.MultiheadAttention(16, 2))
    model, x = Wrapped(lambda x: layer(x, x, x, need_weights=False)[0], layer), head(12, 2, 16)
    with torch.no_grad():
        if tool == "export":
            torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
            recorded = torch.export.load(io.BytesIO(file.getvalue())).module()
        elif tool == "trace":
            recorded = torch.jit.trace(model, x)
        else:
            recorded = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(with_gradients(each(x), [x]) for each in (recorded, model)))
    if tool == "export":
        point = (x.detach(),)
        torch.testing.assert_close(*(torch.func.jvp(f, point, point) for f in (recorded, model)))


def test_it_keeps_no_scores_and_no_copies_of_shared_heads():
    heads, kept = [head(1, 8, 200, 8), head(1, 1, 200, 8), head(1, 1, 200, 8)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        in_region(*heads)
    assert sorted(kept) == [1600, 1600, 12800]


def test_a_compiled_region_fuses_it():
    model, heads = compiled(lambda *heads: sdpa(*heads, is_causal=True, enable_gqa=True)), grouped()
    with mixprec.autocast("bf16"):
        output, fused, stock = run_fused(model, *heads)
    assert (fused, stock) == (["attention"], [])
    assert relative_error(output, exact_causal(*heads)) < 0.01
