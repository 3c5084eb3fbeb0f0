"""The attention kernel against float64, and the spellings that lead to it."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mixprec
from mixprec import _C
from mixprec._compile.layouts import TYPE_CODES
from support.compiled import compiled, run_fused
from support.contract import relative_error
from support.programs import attend, exact_attention

SIZES = st.sampled_from([1, 2, 7, 32, 33, 70, 300])
MASKS = ["none", "causal", "bool", "padding", "window", "minus infinity", "least", "bias"]


def make_mask(kind, batch, heads, queries, keys, dtype):
    """Some rows are wholly hidden."""
    if kind in ("none", "causal"):
        return None
    if kind == "bias":
        return torch.randn(1, heads, queries, keys).to(dtype)
    places = torch.arange(keys)
    if kind == "padding":
        ends = torch.randint(keys + 1, (2, batch, 1, 1, 1)).sort(0).values
        return (places >= ends[0]) & (places < ends[1])
    if kind == "window":
        behind = torch.arange(queries)[:, None] + keys - queries - places
        return ((behind >= 0) & (behind < 9))[None, None]
    visible = torch.rand(batch, 1, queries, keys) < torch.rand(queries, 1) * 1.3 - 0.2
    hidden = torch.finfo(dtype).min if kind == "least" and dtype != torch.float16 else -math.inf
    return visible if kind == "bool" else torch.where(visible, 0, hidden).to(dtype)


@settings(max_examples=150)
@given(
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2), (4, 1)]),
    sizes=st.tuples(st.integers(1, 2), SIZES, SIZES),
    features=st.sampled_from([(1, 1), (8, 8), (64, 64), (20, 37), (400, 3)]),
    kind=st.sampled_from(MASKS),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    cap=st.sampled_from([0.0, 0.0, 2.0]),
    threads=st.sampled_from([1, 2, 5]),
)
def test_against_float64(backend, heads, sizes, features, kind, dtype, cap, threads):
    batch, queries, keys = sizes
    query = torch.randn(batch, queries, heads[0], features[0]).to(dtype).transpose(1, 2)
    key, value = (torch.randn(batch, heads[1], keys + 3, n).to(dtype)[:, :, 3:] for n in features)
    mask = make_mask(kind, batch, heads[0], queries, keys, dtype)
    options = mask, features[0] ** -0.5, cap, kind == "causal"
    result = attend(query, key, value, *options, threads)
    tolerance = 2e-5 if dtype == torch.float32 else 0.02
    expected = exact_attention(query, key, value, *options)
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)


@settings(max_examples=40)
@given(
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2)]),
    sizes=st.tuples(st.integers(1, 2), SIZES, SIZES),
    features=st.sampled_from([(1, 1), (8, 8), (64, 64), (20, 37)]),
    kind=st.sampled_from([kind for kind in MASKS if kind != "least"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    threads=st.sampled_from([1, 2, 5]),
)
def test_gradients_against_float64(backend, heads, sizes, features, kind, dtype, threads):
    batch, queries, keys = sizes
    query = torch.randn(batch, queries, heads[0], features[0]).to(dtype).transpose(1, 2)
    key, value = (torch.randn(batch, heads[1], keys + 3, n).to(dtype)[:, :, 3:] for n in features)
    mask = make_mask(kind, batch, heads[0], queries, keys, dtype)
    gradient = torch.randn(*query.shape[:3], features[1]).to(dtype)
    found = [torch.full(x.shape, math.nan, dtype=dtype) for x in (query, key, value)]
    whole = None if mask is None else mask.expand(*query.shape[:3], keys)
    options = 0.3, kind == "causal", TYPE_CODES[dtype], found, False, threads
    _C.attention_backward(query, key, value, whole, gradient, *options[:3], None, *options[3:])
    wide = [x.double().requires_grad_() for x in (query, key, value)]
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = F.scaled_dot_product_attention(
            *wide, mask, 0.0, kind == "causal", scale=0.3, enable_gqa=True
        )
    limit = 2e-5 if dtype == torch.float32 else 0.01
    for ours, exact in zip(
        found, torch.autograd.grad(result, wide, gradient.double()), strict=True
    ):
        assert (ours - exact).norm() <= limit * (exact.norm() + 0.1 * math.sqrt(exact.numel()))


@pytest.mark.parametrize("queries", [1, 40])
def test_a_nan_spoils_its_own_query_only(backend, queries):
    query, key, value = torch.randn(1, 2, queries, 8), *torch.randn(2, 1, 2, 500, 8)
    query[0, 1, 0, 3] = math.nan
    result = attend(query, key, value, None, 1.0, 0.0, False, 2)
    assert torch.equal(result.isnan(), query.isnan().any(-1, keepdim=True).expand_as(result))


@pytest.mark.parametrize("queries", [1, 40])
def test_hidden_keys_at_the_ends_are_not_read(backend, queries):
    query, key, value = torch.randn(1, 2, queries, 8), *torch.randn(2, 1, 2, 700, 8)
    mask = torch.zeros(1, 1, 1, 700, dtype=torch.bool)
    mask[..., 90:411] = True
    expected = exact_attention(query, key, value, mask, 1.0, 0.0, False)
    key[:, :, ~mask.flatten()] = value[:, :, ~mask.flatten()] = math.nan
    assert relative_error(attend(query, key, value, mask, 1.0, 0.0, False, 2), expected) < 1e-5


@pytest.mark.parametrize("features", [32, 64, 96])
def test_values_that_overlap(backend, features):
    query, key = torch.randn(2, 1, 1, 256, features).bfloat16()
    value = torch.randn(1, 1, 255 + features).bfloat16().unfold(2, features, 1)
    options = None, 0.1, 0.0, False
    assert (
        relative_error(
            attend(query, key, value, *options, 1), exact_attention(query, key, value, *options)
        )
        < 0.01
    )


def test_a_query_that_sees_nothing_gets_zeros_beside_an_infinite_value(backend):
    query, key, value = torch.randn(3, 1, 1, 20, 8)
    value[..., 3, :] = math.inf
    mask = (torch.arange(20) != 1)[:, None].repeat(1, 1, 1, 20)
    assert not attend(query, key, value, mask, 1.0, 0.0, False, 1)[..., 1, :].any()


def test_slices_of_one_tensor_in_turn():
    model, whole = (
        compiled(lambda x: F.scaled_dot_product_attention(x, x, x)),
        torch.randn(4, 3, 10, 16),
    )
    for x in whole[:, :, :7], whole[:2], whole[:, :, :5]:
        torch.testing.assert_close(run_fused(model, x)[0], F.scaled_dot_product_attention(x, x, x))


def repeated(x):
    batch, heads, length, features = x.shape
    return (
        x[:, :, None].expand(batch, heads, 2, length, features).reshape(batch, -1, length, features)
    )


SPELLINGS = {
    "function": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True),
    "causal": lambda q, k, v, m: F.scaled_dot_product_attention(
        q, repeated(k), repeated(v), is_causal=True
    ),
    "added": lambda q, k, v, m: (q @ repeated(k).mT / 4 + m).softmax(-1) @ repeated(v),
    "filled": lambda q, k, v, m: F.dropout(
        F.softmax((0.3 * (q @ repeated(k).transpose(2, 3))).masked_fill(m > 2, -math.inf), dim=3),
        0.1,
        False,
    ).matmul(repeated(v)),
    "capped": lambda q, k, v, m: (
        torch.softmax(m + torch.tanh(q @ repeated(k).mT * 0.5 / 3) * 3, -1) @ repeated(v)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_step(name):
    model = compiled(SPELLINGS[name])
    for queries, keys in (9, 13), (20, 70):
        inputs = (
            torch.randn(2, 4, queries, 16),
            *torch.randn(2, 2, 2, keys, 16),
            torch.randn(2, 1, queries, keys),
        )
        result, fused, _ = run_fused(model, *inputs)
        assert fused == ["attention"]
        assert relative_error(result, SPELLINGS[name](*(x.double() for x in inputs))) < 1e-5


def test_weights_that_are_returned_stay_in_stock():
    def function(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    inputs = torch.randn(3, 2, 2, 5, 8)
    result, fused, _ = run_fused(compiled(function), *inputs)
    assert fused == []
    torch.testing.assert_close(result, function(*inputs))


@pytest.mark.parametrize(
    ("dtype", "region", "expected"),
    [(torch.float32, False, True), (torch.float16, False, False), (torch.float32, True, False)],
)
def test_only_plain_attention_may_be_rounded_to_bf16(monkeypatch, dtype, region, expected):
    asked, make = [], _C.attention_instruction
    monkeypatch.setattr(_C, "attention_instruction", lambda *x: asked.append(x[-1]) or make(*x))
    layer = mixprec.convert(torch.nn.Sequential(torch.nn.Linear(8, 8)), "fp16").to(dtype)
    model = compiled(lambda x: F.scaled_dot_product_attention(layer(x), x, x))
    with torch.no_grad(), mixprec.autocast("fp16") if region else contextlib.nullcontext():
        model(torch.randn(1, 2, 12, 8).to(dtype))
    assert asked == [expected]
