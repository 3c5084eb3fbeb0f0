"""Each fused operator and its backward pass, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mixprec._ops.formulas import Function
from mixprec._ops.training import loss
from mixprec._ops.training.activation import activate
from mixprec._ops.training.attention import attention
from mixprec._ops.training.dropout import dropout
from mixprec._ops.training.norm import normalize
from mixprec._ops.training.rotary import rotate
from support.contract import relative_error
from support.training import saved_tensors

FP32 = {"dtype": torch.float32}
KEPT = {torch.float32: 2e-6, torch.bfloat16: 4e-3, torch.float8_e4m3fn: 0.05}
ACTIVATIONS = {
    Function.SILU: F.silu,
    Function.GELU: F.gelu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
}


def check(ours, exact, operands, limit=2e-6):
    """Only gradients may pass 2e-6."""
    own = [x.clone().requires_grad_() for x in operands]
    wide = [x.double().requires_grad_() for x in operands]
    result, expected = ours(*own), exact(*wide)
    assert relative_error(result, expected) < 2e-6
    gradient = torch.randn_like(result)
    found = torch.autograd.grad(result, own, gradient)
    for each, wanted in zip(found, torch.autograd.grad(expected, wide, gradient), strict=True):
        assert (each - wanted).norm() <= limit * wanted.norm() + 1e-6 * gradient.norm()


def seeded(function):
    return lambda *arguments: (torch.manual_seed(3), function(*arguments))[1]


def mask_of(shape, p):
    return seeded(dropout)(torch.ones(shape), p).double() if p else 1.0


@pytest.mark.parametrize("function", ACTIVATIONS)
@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("count", [1, 2])
def test_activations_and_gates(backend, function, kept, count):
    check(
        lambda x, other=None: activate(x, other, function, (1, 0), kept=kept, **FP32),
        lambda x, other=1: ACTIVATIONS[function](x) * other,
        [3 * torch.randn(70, 333).t() for _ in range(count)],
        KEPT[kept],
    )


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("shape", [(5, 37), (3, 300, 96), (2, 5000)])
def test_norms(backend, kept, shape):
    input, (weight, bias) = torch.randn(shape) + 2, torch.randn(2, shape[-1])
    check(
        lambda *given: normalize(*given, 0.1, True, kept=kept, **FP32),
        lambda x, *rest: F.layer_norm(x, shape[-1:], *rest, 0.1),
        [input, weight, bias],
        KEPT[kept],
    )
    check(
        lambda x: normalize(x, None, None, 0.1, False, kept=kept, **FP32),
        lambda x: F.rms_norm(x, shape[-1:], eps=0.1),
        [input],
        KEPT[kept],
    )


def test_one_value_may_hold_a_whole_norm_in_fp8():
    input = torch.zeros(1, 4095).index_fill_(1, torch.tensor(0), 1e9).requires_grad_()
    weight = torch.ones(4095, requires_grad=True)
    normalize(input, weight, None, 0.0, False, kept=torch.float8_e4m3fn, **FP32).sum().backward()
    assert weight.grad[0] == 64


def test_a_rotary_embedding(backend):
    cos, sin = torch.randn(2, 2, 1, 9, 24)
    check(
        lambda x: rotate(x, cos, sin, (0, 2, 1, 3), **FP32),
        lambda x: x * cos + torch.cat((-x[..., 12:], x[..., :12]), -1) * sin,
        [torch.randn(2, 9, 5, 24).transpose(1, 2)],
    )


@pytest.mark.parametrize("shape", [(7,), (3, 50000), (900, 101)])
def test_dropout_with_a_residual(backend, shape):
    check(
        seeded(lambda x, residual: dropout(x, 0.3, residual)),
        lambda x, residual: x * mask_of(shape, 0.3) + residual,
        torch.randn(2, *shape).unbind(),
    )


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_dropout_has_stocks_distribution(p):
    first, second = (dropout(torch.ones(1024, 1024), p) for _ in range(2))
    assert first.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    a, b = (((x == 0).double() - p) / math.sqrt(p * (1 - p)) for x in (first, second))
    shifted = (a.roll(step, dim) for dim in (0, 1) for step in (1, 2, 8, 16, 64))
    for values in a, a * b, *(a * x for x in shifted):
        assert abs(values.mean()) < 4.5 / 1024
    for dim in 0, 1:  # Rows and columns vary as much as chance has them.
        assert 0.8 < a.mean(dim).var() * 1024 < 1.2


def test_dropout_depends_on_the_seed_alone(backend, set_threads):
    masks = [(set_threads(count), mask_of((300, 700), 0.5))[1] for count in (1, 3)]
    assert torch.equal(*masks) and masks[0][0, :8].tolist() == [0, 0, 2, 0, 0, 0, 0, 0]


@given(
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2)]),
    lengths=st.tuples(*[st.sampled_from([1, 5, 33, 130, 300])] * 2),
    kind=st.sampled_from(["none", "causal", "padding", "bias"]),
    p=st.sampled_from([0.0, 0.1, 0.5]),
)
def test_attention(backend, heads, lengths, kind, p):
    scores = (2, heads[0], *lengths)
    mask = torch.randn(scores[1:]) if kind == "bias" else None
    if kind == "padding":
        mask = torch.arange(lengths[1]) >= torch.tensor([0, lengths[1] // 2]).view(2, 1, 1, 1)
    visible = torch.ones(lengths, dtype=torch.bool).tril() if kind == "causal" else mask

    def exact(query, key, value):
        key, value = (x.repeat_interleave(heads[0] // heads[1], 1) for x in (key, value))
        logits = query @ key.mT * 0.3
        if visible is not None:
            logits = logits + mask if kind == "bias" else logits.where(visible, -math.inf)
        return logits.softmax(-1) * mask_of(scores, p) @ value

    options = 0.3, kind == "causal", torch.float32
    sizes = (heads[0], lengths[0], 20), (heads[1], lengths[1], 20), (heads[1], lengths[1], 12)
    check(
        seeded(lambda *given: attention(*given, mask, p, options, (0, 2, 1, 3), **FP32)),
        exact,
        [torch.randn(2, *size) for size in sizes],
        1e-5,
    )


def test_attention_with_a_learned_mask_drops_the_same_weights():
    heads, mask = torch.randn(3, 2, 2, 9, 8), torch.randn(9, 9, requires_grad=True)
    options = 0.5, (None, False, torch.float32), (0, 1, 2, 3)
    run = seeded(lambda mask: attention(*heads, mask, *options, **FP32))
    torch.testing.assert_close(run(mask), run(mask.detach()))
    assert torch.autograd.grad(run(mask).sum(), mask)[0].any()


def test_attention_keeps_only_its_operands():
    heads = torch.randn(3, 1, 2, 500, 8, requires_grad=True)
    options = None, 0.1, (None, True, torch.float32), (0, 1, 2, 3)
    _, saved = saved_tensors(lambda: attention(*heads, *options, **FP32))
    assert sum(x.numel() for x in saved) == heads.numel()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("classes", [2, 37, 5000])
def test_cross_entropy(backend, reduction, smoothing, classes):
    labels = torch.randint(classes, (41,))
    options = {"ignore_index": 1, "reduction": reduction, "label_smoothing": smoothing}
    check(
        lambda x: loss.cross_entropy(x, (labels, 1, smoothing), reduction, **FP32),
        lambda x: F.cross_entropy(x, labels, **options),
        [4 * torch.randn(41, classes)],
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("finish", [lambda x: x, torch.tanh])
def test_a_head_in_chunks(monkeypatch, reduction, finish):
    monkeypatch.setattr(loss, "_CHUNK_VALUES", 0)
    labels, rows = torch.randint(-1, 50, (700,)), []

    def logits_of(input, weight, bias):
        rows.append(len(input))
        return finish(F.linear(input, weight, bias))

    head = loss.Head(logits_of, 50, finish is torch.tanh)
    options = {"ignore_index": -1, "reduction": reduction, "label_smoothing": 0.1}
    check(
        lambda x, *rest: loss.head_loss(x, rest, (labels, -1, 0.1), reduction, head, torch.float32),
        lambda *given: F.cross_entropy(finish(F.linear(*given)).flatten(0, 1), labels, **options),
        [torch.randn(2, 350, 16), torch.randn(50, 16), torch.randn(50)],
    )
    assert rows == [234, 233, 233]


def test_a_loss_that_ignores_every_row_is_stocks():
    logits = torch.randn(3, 4, requires_grad=True)
    target, head = (torch.full((3,), -100), -100, 0.0), loss.Head(torch.clone, 4, False)
    for value in (
        loss.cross_entropy(logits, target, "mean", **FP32),
        loss.head_loss(logits, (), target, "mean", head, torch.float32),
    ):
        assert value.isnan() and not torch.autograd.grad(value, logits)[0].any()


@pytest.mark.parametrize("label", [-1, 4, 2**40])
def test_a_label_that_is_no_class_raises_stocks_error(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        loss.cross_entropy(torch.ones(1, 4), (torch.tensor([label]), -100, 0.0), "sum", **FP32)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("is_in_gradient", [False, True])
def test_a_value_that_is_not_finite_stays_visible(bad, kept, is_in_gradient):
    order, labels = (0, 1, 2, 3), torch.zeros(4, dtype=torch.int64)
    for operator in (
        lambda x: activate(x, x, Function.GELU, order, kept=kept, **FP32),
        lambda x: normalize(x, None, None, 1e-5, True, kept=kept, **FP32),
        lambda x: rotate(x, torch.ones(8), torch.ones(8), order, **FP32),
        lambda x: dropout(x, 0.9),
        lambda x: attention(x, x, x, None, 0.5, (None, True, torch.bfloat16), order, **FP32),
        lambda x: loss.cross_entropy(x, (labels, -100, 0.0), "none", **FP32),
    ):
        input = torch.randn(1, 1, 4, 8)
        input[..., 2, 2] = 0.5 if is_in_gradient else bad
        result = operator(input.requires_grad_())
        gradient = torch.ones_like(result)
        gradient.view(-1)[2] = bad
        visible = torch.autograd.grad(result, input, gradient)[0] if is_in_gradient else result
        assert not visible.isfinite().all()
