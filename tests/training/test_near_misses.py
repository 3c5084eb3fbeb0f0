"""Graphs that look like what the passes fuse, and must keep eager's values and gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from support.compiled import Wrapped
from support.contract import relative_error
from support.training import call_whole, gradients, steps_of

LABELS = torch.tensor([1, 0, 4, 2, 2, 3])


def stopped(function, *arguments):
    with torch.no_grad():
        return function(*arguments)


def in_bf16(function, *arguments):
    with torch.autocast("cpu"):
        return function(*arguments)


def rms(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def weights_of(x):
    return (x @ x.transpose(-1, -2)).softmax(-1)


def turned(x, halves, angles):
    return x * angles.cos() + torch.cat((-halves[..., 4:], halves[..., :4]), -1) * angles.sin()


def loss(logits, **options):
    return F.cross_entropy(logits, LABELS, **options)


CASES = {
    "a stopped head": lambda x, w: loss(stopped(F.linear, x, w)) + x.mean(),
    "stopped weights": lambda x, w: stopped(weights_of, x[None, None]) @ w[None, None],
    "a stopped norm": lambda x, w: stopped(F.layer_norm, x, (8,)) * w[0],
    "a stopped dropout": lambda x, w: stopped(F.dropout, x, 1e-9) + w,
    "a stopped root": lambda x, w: x * stopped(rms, x),
    "a stopped cast": lambda x, w: x * rms(stopped(torch.Tensor.float, x.bfloat16())),
    "a stopped sigmoid": lambda x, w: x * stopped(torch.sigmoid, x),
    "detached halves": lambda x, w: turned(x, x.detach(), w.detach()),
    "a head under autocast": lambda x, w: loss(in_bf16(F.linear, x, w).float()),
    "a cap on widened logits": lambda x, w: loss(
        30 * torch.tanh(F.linear(x.bfloat16(), w.bfloat16()).float() / 30)
    ),
    "a learned shift": lambda x, w: loss(F.linear(x, x + 1) + w[:, :1]) + x.sum(),
    "a bias for each row": lambda x, w: loss(F.linear(x[None], w, w[:, :6]).view(-1, 6)),
    "one class": lambda x, w: F.cross_entropy(1.0 + x[:, :1], 0 * LABELS) + x.sum(),
    "an old reduction": lambda x, w: loss(x, reduction="elementwise_mean"),
    "vmap": lambda x, w: torch.vmap(lambda row: F.gelu(w) * row)(x),
}


@pytest.mark.filterwarnings("ignore:reduction='elementwise_mean'")
@pytest.mark.parametrize("name", CASES)
def test_it_is_as_in_eager(name):
    operands, results = [nn.Parameter(torch.randn(6, 8)) for _ in range(2)], []
    for model in Wrapped(CASES[name]), mixprec.compile(Wrapped(CASES[name])):
        output = call_whole(model, *operands)
        slopes = torch.linspace(1, 2, output.numel()).view(output.shape)
        results.append((output, torch.autograd.grad(output, operands, slopes, allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_rows_that_are_also_the_weight_are_not_chunked():
    model = mixprec.compile(Wrapped(lambda x: loss(F.linear(x, x))))
    assert "HeadLoss" not in steps_of(call_whole(model, nn.Parameter(torch.randn(6, 8))))


def test_an_fp16_head_does_not_overflow():
    head = nn.Linear(8, 11).half()
    nn.init.zeros_(head.weight)
    eager = Wrapped(lambda x, labels: F.cross_entropy(head(x).float(), labels), head)
    batch = torch.full((4096, 8), 20.0).half(), torch.zeros(4096, dtype=torch.int64)
    expected = gradients(eager, eager(*batch))
    model = mixprec.compile(eager)
    assert relative_error(gradients(model, call_whole(model, *batch)), expected) < 2e-3


def test_the_callers_mask_may_be_filled_again():
    model = mixprec.compile(Wrapped(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)))
    input = torch.randn(2, 2, 5, 8, requires_grad=True)
    with torch.inference_mode():
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
    (expected,) = torch.autograd.grad(model.function(input, mask).sum(), input)
    output = call_whole(model, input, mask)
    with torch.inference_mode():
        mask.fill_(True)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), input)[0], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_update_its_buffers(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU())
    input, found = torch.randn(6, 8, requires_grad=True), []
    for part, prepare in (block, lambda x: x), (copy.deepcopy(block), mixprec.compile):
        model = prepare(
            Wrapped(lambda x, part=part: checkpoint(part, x, use_reentrant=reentrant), part)
        )
        found.append(gradients(model, call_whole(model, input).square().sum()))
    assert relative_error(*found) < 1e-5


def test_a_checkpoint_refuses_an_input_that_was_filled_again():
    block = nn.Sequential(nn.BatchNorm1d(8), nn.GELU())
    model = mixprec.compile(Wrapped(lambda x: checkpoint(block, x, use_reentrant=False), block))
    output = call_whole(model, input := torch.randn(6, 8))
    input.normal_()
    with pytest.raises(RuntimeError, match="changed in place"):
        output.sum().backward()


@pytest.mark.parametrize("label", [-100, 1])
def test_an_infinite_shift_shows_unless_its_row_is_ignored(label):
    head = nn.Linear(8, 5)
    model = Wrapped(lambda x, shift, labels: F.cross_entropy(head(x) + shift, labels), head)
    shift, labels = torch.tensor([[0.0], [-torch.inf]]), torch.tensor([0, label])
    expected = model(input := torch.randn(2, 8, requires_grad=True), shift, labels)
    found = call_whole(mixprec.compile(model), input, shift, labels)
    assert steps_of(found)["HeadLoss"] == 1
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_what_no_converted_layer_touches_is_not_rounded():
    layer = mixprec.convert(nn.Linear(8, 8))

    def function(x):
        attended = F.scaled_dot_product_attention(x, x, x)
        return layer(x), attended, F.dropout(F.layer_norm(x, (8,)), 1e-9)

    input = torch.randn(2, 2, 5, 8, requires_grad=True)
    found = call_whole(mixprec.compile(Wrapped(function, layer)), input)
    torch.testing.assert_close(found, function(input))
