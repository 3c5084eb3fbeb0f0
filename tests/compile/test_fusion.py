"""What becomes one step, and that it gives eager's values."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from mixprec._compile import assembly
from support.compiled import Wrapped, compiled, run_fused
from support.contract import relative_error

ACTIVATIONS = {
    "gelu": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))
    ),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_spelled_out_activation_joins_its_product(name):
    x, w = torch.randn(9, 16), torch.randn(20, 16)
    result, fused, stock = run_fused(compiled(lambda x, w: ACTIVATIONS[name](F.linear(x, w))), x, w)
    assert (fused, stock) == ([f"linear + {name}"], [])
    assert relative_error(result, ACTIVATIONS[name](x.double() @ w.double().T)) < 1e-6


def test_a_function_that_is_only_near_gelu_is_kept():
    def function(x, w):
        y = F.linear(x, w)
        return 0.5 * y * (1 + torch.tanh(0.7979 * (y + 0.0447 * y**3)))

    x, w = torch.randn(9, 16), torch.randn(20, 16)
    result, fused, _ = run_fused(compiled(function), x, w)
    assert "gelu" not in str(fused)
    assert relative_error(result, function(x.double(), w.double())) < 1e-6


CHANGES = {
    "fp32": lambda model: model,
    "bf16": mixprec.convert,
    "bf16 tensors": lambda model: mixprec.convert(model.bfloat16()),
    "fp16": lambda model: mixprec.convert(model, "fp16"),
    "int8": mixprec.quantize,
    "int8 per row": lambda model: mixprec.quantize(model, "int8", "per_row"),
    "int8 weights": lambda model: mixprec.quantize(model, "int8", None),
    "fp8": lambda model: mixprec.quantize(model, "fp8"),
}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(128), nn.Linear(200, 128)
        self.gate, self.up = nn.Linear(128, 200), nn.Linear(128, 200, bias=False)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def check(eager, inputs, limit=0.01):
    model = mixprec.compile(copy.deepcopy(eager))
    for x in inputs:
        x = x.to(next(eager.parameters()).dtype)
        result, fused, stock = run_fused(model, x)
        with torch.no_grad():
            expected = eager(x)
        assert result.dtype == expected.dtype and result.stride() == expected.stride()
        assert relative_error(result, expected.double()) < limit
    return fused, stock


@pytest.mark.parametrize("name", CHANGES)
def test_a_gated_block(name, backend):
    fused, stock = check(
        CHANGES[name](Gated().eval()), [torch.randn(rows, 128) for rows in (2, 13, 600)]
    )
    assert fused == ["rms_norm + multiply", "linear + silu", "linear + multiply", "linear + add"]
    assert stock == []


def test_products_that_share_their_codes_keep_eagers_bits(backend):
    layers = [mixprec.quantize(nn.Linear(130, n)) for n in (128, 7, 300)]
    model = Wrapped(lambda x: [layer(x) for layer in layers], *layers).eval()
    for rows in 3, 70, 500:
        x = torch.randn(rows, 130) ** 3
        results, fused, _ = run_fused(mixprec.compile(model), x)
        assert fused == ["linear"] * 3
        assert all(
            torch.equal(result, layer(x)) for result, layer in zip(results, layers, strict=True)
        )


class Residual(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1, groups=groups), nn.BatchNorm2d(32)
        self.norm.running_var.uniform_(0.5, 2)
        for each in self.norm.running_mean, self.norm.weight.data, self.norm.bias.data:
            each.normal_()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"]
)
@pytest.mark.parametrize("groups", [1, 4, 32])
@pytest.mark.parametrize("name", ["fp32", "bf16", "int8"])
def test_a_convolution_takes_its_norm_and_residual(name, groups, layout):
    eager = CHANGES[name](Residual(groups).eval().to(memory_format=layout))
    inputs = [
        torch.randn(n, 32, side, side + 1).to(memory_format=layout) for n, side in ((2, 5), (3, 33))
    ]
    fused, _ = check(eager, inputs, 1e-3)
    assert fused[-1] == "convolution + multiply + add + add + maximum"


def blocks(count):
    return [mixprec.quantize(Residual(1).eval()) for _ in range(count)]


def test_int8_images_have_their_channels_last_inside():
    eager = nn.Sequential(*blocks(3), nn.MaxPool2d(2), *blocks(3)).eval()
    fused, stock = check(eager, [torch.randn(2, 32, 8, 6), torch.randn(3, 32, 14, 10)], 0.02)
    assert fused[-1] == "copy" and fused.count("copy") == 2
    assert set(stock) <= {"max_pool2d", "with_channels_last"}


@pytest.mark.parametrize(
    "view", [lambda x: x.view(len(x), -1), lambda x: torch.einsum("nchw->nhwc", x)]
)
def test_an_image_that_is_shared_keeps_its_order(view):
    layers = nn.Sequential(*blocks(12)).eval()

    def function(x):
        middle = layers[:6](x)
        rows = view(middle)
        rows.mul_(-1)
        return layers[6:](middle), rows

    x = torch.randn(2, 32, 6, 6)
    results, fused, _ = run_fused(mixprec.compile(Wrapped(function, layers).eval()), x)
    assert "copy" in fused
    with torch.no_grad():
        for result, expected in zip(results, function(x), strict=True):
            assert result.stride() == expected.stride()
            assert relative_error(result, expected.double()) < 0.02


@pytest.mark.parametrize("width", [64, 120])
def test_a_table_that_is_packed_for_its_head_is_read_in_place(width):
    table, head = nn.Embedding(128, width), nn.Linear(width, 128, bias=False)
    head.weight = table.weight
    model = mixprec.quantize(Wrapped(lambda ids: table(ids), table, head).eval())
    assert table.weight.stored.plain_shape
    ids = torch.randperm(128).view(8, 16)
    result, fused, stock = run_fused(mixprec.compile(model), ids)
    assert "embedding" in fused and "embedding" not in stock
    torch.testing.assert_close(result, table(ids))
    with pytest.raises(IndexError):
        run_fused(model, ids + 1)


def test_asking_for_a_size_does_not_end_a_program(monkeypatch):
    def function(x, w):
        y = F.linear(x, w)
        return F.linear(y, w) + torch.arange(y.size(0) // 2 * y.size(1)).sum()

    made, program = [], assembly.Program
    monkeypatch.setattr(assembly, "Program", lambda *given: made.append(1) or program(*given))
    model, w = compiled(function), torch.randn(8, 8)
    for x in torch.randn(5, 8), torch.randn(12, 8):
        torch.testing.assert_close(run_fused(model, x, w)[0], function(x, w))
    assert len(made) == 1


def test_a_depthwise_result_is_narrowed_only_after_its_formula():
    def function(x, w):
        return (F.conv2d(x, w, groups=8) * 1e-3).half()

    x, w = torch.randn(2, 8, 9, 9) * 1e5, torch.randn(8, 1, 3, 3)
    torch.testing.assert_close(run_fused(compiled(function), x, w)[0], function(x, w))


def test_autocast_rounds_stock_products():
    x, w = torch.randn(9, 16), torch.randn(20, 16)
    with torch.autocast("cpu"):
        result, fused, _ = run_fused(compiled(lambda x, w: F.linear(x, w)), x, w)
    assert fused == ["linear"]
    torch.testing.assert_close(result, (x.bfloat16().double() @ w.bfloat16().double().T).bfloat16())


def test_a_write_to_an_input_is_seen_in_order():
    def function(x, w, cache):
        before = F.linear(cache, w) * 2
        cache[:2].copy_(F.linear(x, w) + cache[2:4])
        return before, F.linear(cache, w), cache.sum()

    x, w, cache = torch.randn(2, 8), torch.randn(8, 8), torch.randn(5, 8)
    own, version = cache.clone(), cache._version
    torch.testing.assert_close(run_fused(compiled(function), x, w, cache)[0], function(x, w, own))
    torch.testing.assert_close(cache, own)
    assert cache._version > version


def test_the_backend_has_a_name():
    eager = Gated().eval()
    result, fused, _ = run_fused(torch.compile(eager, backend="mixprec"), x := torch.randn(3, 128))
    assert len(fused) == 4
    torch.testing.assert_close(result, eager(x))


def test_with_gradients_the_named_backend_gives_eagers():
    eager, x = Gated(), torch.randn(3, 128, requires_grad=True)
    both = [
        torch.autograd.grad(each(x).sum(), [x, *eager.parameters()])
        for each in (torch.compile(eager, backend="mixprec"), eager)
    ]
    torch.testing.assert_close(*both)
