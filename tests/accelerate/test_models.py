import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from mixprec._ops import recording
from support.contract import relative_error
from support.process import python_output

MODELS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, padding="same"), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), (2, 4, 9, 8)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4, bias=False), (4, 9, 8)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, dilation=2), (2, 4, 5, 6, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), (2, 4, 5, 6)),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", 1e-5, True), (2, 9, 32)),
    "gru": (lambda: nn.GRU(8, 16), (5, 3, 8)),
    "rnn": (lambda: nn.RNN(8, 16, bidirectional=True), (5, 3, 8)),
}


def passes(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    output = output[0] if isinstance(output, tuple) else output
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, [x, *model.parameters()], gradient.to(output))]


def assert_all_near(results, references, tolerance=0.02):
    for ours, theirs in zip(results, references, strict=True):
        assert relative_error(ours, theirs.detach().double()) < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_16_bit_models_train_on_our_kernels(accelerated, dtype, name):
    make, shape = MODELS[name]
    model, x = make().to(dtype), torch.randn(shape).to(dtype)
    with recording() as products:
        results = passes(model, x)
    assert len(products) >= 3
    assert all(result.dtype == dtype for result in results)
    assert_all_near(results, passes(copy.deepcopy(model).double(), x.double()))


@pytest.mark.parametrize("name", MODELS)
def test_fp32_is_bit_identical(name):
    make, shape = MODELS[name]
    model, x = make(), torch.randn(shape)
    expected = passes(model, x)
    with mixprec.accelerate(force=True), recording() as products:
        assert all(map(torch.equal, passes(model, x), expected))
    assert not products


@pytest.mark.parametrize("name", ["conv2d", "conv3d", "transposed"])
def test_channels_last_results_have_stocks_strides(dtype, name):
    make, shape = MODELS[name]
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    model, x = make().to(dtype), torch.randn(shape).to(dtype, memory_format=layout)
    expected = passes(model, x)
    with mixprec.accelerate(force=True):
        results = passes(model, x)
    assert [r.stride() for r in results] == [e.stride() for e in expected]
    assert_all_near(results, expected)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoders_fast_path(accelerated, dtype, padded):
    model = nn.TransformerEncoder(MODELS["encoder"][0](), 1).to(dtype).eval()
    x = torch.randn(2, 9, 32).to(dtype)
    padding = torch.arange(9) >= torch.tensor([[9], [5]]) if padded else None
    with torch.inference_mode(), recording() as products:
        result = model(x, src_key_padding_mask=padding)
    assert len(products) >= 4
    with torch.no_grad():
        assert_all_near([result], [model.double()(x.double(), src_key_padding_mask=padding)])


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_fused_attention(accelerated, dtype, mask, queries):
    heads = [torch.randn(2, h, n, 16).to(dtype) for h, n in [(4, queries), (2, 40), (2, 40)]]
    scores = torch.randn(2, 1, 1, 40).to(dtype).expand(2, 4, queries, 40)

    def attend(dtype):
        inputs = [x.to(dtype).requires_grad_() for x in heads]
        given = {"bool": scores > -1, "float": scores.to(dtype)}.get(mask)
        output = F.scaled_dot_product_attention(
            *inputs, given, is_causal=mask == "causal", scale=0.3, enable_gqa=True
        )
        assert output.dtype == dtype
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    for ours, theirs in zip(attend(dtype), attend(torch.float64), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm() + 1e-4


def test_lstm_under_autocast_survives_an_undo_before_backward(dtype):
    model, x = nn.LSTM(8, 16, 2), torch.randn(5, 3, 8)
    with mixprec.accelerate(force=True), torch.autocast("cpu", dtype):
        output = model(x)[0]
    assert output.dtype == dtype
    gradients = [torch.autograd.grad(y.sum(), model.parameters()) for y in (output, model(x)[0])]
    assert_all_near(*gradients)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_reaches_our_kernels(accelerated):
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.Linear(7, 5)).bfloat16()
    x = torch.randn(2, 4, 9).bfloat16()
    traced = torch.jit.trace(model, x)
    with recording() as products:
        result = traced(x)
    assert len(products) >= 2
    assert torch.equal(result, model(x))


@pytest.mark.skipif("avx2" not in mixprec.backends(), reason="needs an x86 CPU")
def test_a_cpu_without_native_kernels_needs_no_force():
    script = """
import torch, mixprec
assert mixprec.accelerate().dtypes == (torch.bfloat16, torch.float16)
model, x = torch.nn.LSTM(8, 16), torch.randn(5, 3, 8)
expected = model(x)[0]
with torch.autocast("cpu"):
    print(torch.allclose(model(x)[0].float(), expected, atol=0.02))
print(torch.allclose(model.bfloat16()(x.bfloat16())[0].float(), expected, atol=0.02))
"""
    assert python_output("-c", script, ONEDNN_MAX_CPU_ISA="AVX2").split() == ["True", "True"]
