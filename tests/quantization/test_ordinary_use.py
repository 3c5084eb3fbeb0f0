"""What works on a stock model works on a quantized one."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import mixprec
from support.contract import relative_error
from support.process import python_output
from support.quantized import TOLERANCE, mlp, quantized_copy, snapshot


@pytest.fixture(params=TOLERANCE)
def precision(request):
    return request.param


@pytest.fixture(params=["dynamic", "per_row", "static", None])
def quantize(precision, request):
    def quantize(model):
        examples = torch.randn(200, next(model.parameters()).shape[1])
        return quantized_copy(model, precision, request.param, examples)

    return quantize


def passes(layer, x, gradient):
    x = x.detach().requires_grad_()
    output = layer(x)
    return [output, *torch.autograd.grad(output, [x, layer.bias], gradient)]


def test_no_size_needs_padding(quantize, precision):
    stock = nn.Linear(33, 10)
    layer = quantize(stock)
    for rows in 1, 7, 50:
        arguments = torch.randn(rows, 33), torch.randn(rows, 10)
        for ours, theirs in zip(passes(layer, *arguments), passes(stock, *arguments), strict=True):
            assert ours.shape == theirs.shape
            assert relative_error(ours, theirs) < TOLERANCE[precision]


def test_zero_rows_pass_both_ways(quantize):
    stock, empty = nn.Linear(33, 10), (torch.empty(0, 33), torch.empty(0, 10))
    layer = quantize(stock)
    before = snapshot(layer)
    assert all(map(torch.equal, passes(layer, *empty), passes(stock, *empty)))
    assert snapshot(layer) == before


def test_strides_change_nothing(quantize):
    layer, gradient = quantize(nn.Linear(33, 10)), torch.randn(10).expand(6, 10)
    for x in torch.randn(33, 6).t(), torch.randn(12, 67)[::2, 1::2], torch.randn(33).expand(6, 33):
        expected = passes(layer, x.contiguous(), gradient.contiguous())
        torch.testing.assert_close(passes(layer, x, gradient), expected)


def test_extreme_batches_do_not_spoil_the_next(quantize):
    layer, x = quantize(nn.Linear(33, 10)), torch.randn(6, 33)
    expected, first = layer(x), torch.arange(6 * 33).view(6, 33) == 0
    for finite in x * 0, x * 1e-42, x.masked_fill(first, 1e37):
        assert layer(finite).isfinite().all()
    assert layer(x.masked_fill(first, math.inf)).isfinite().any(1).tolist() == [False] + [True] * 5
    assert torch.equal(layer(x), expected)


def test_a_parent_may_cast_its_input_to_the_weights_dtype(precision):
    stock, x = nn.Linear(33, 10), torch.randn(6, 33)
    layer = quantized_copy(stock, precision)
    assert (layer.weight.dtype, layer.weight.shape) == (torch.float32, (10, 33))
    assert torch.equal(layer(x.double().to(layer.weight.dtype)), layer(x))


@mixprec.exact()
def test_gradients_reach_a_layer_before_a_frozen_one_with_an_adapter(quantize):
    first, adapter = nn.Linear(12, 33), nn.Sequential(nn.Linear(33, 2), nn.Linear(2, 10))
    frozen = quantize(nn.Linear(33, 10)).eval()
    x, gradient = torch.randn(50, 12), torch.randn(50, 10)

    def gradients(middle):
        hidden = first(x)
        trained = [*first.parameters(), *adapter.parameters()]
        return torch.autograd.grad(middle(hidden) + adapter(hidden), trained, gradient)

    decoded = mixprec.revert(copy.deepcopy(frozen))
    for ours, expected in zip(gradients(frozen), gradients(decoded), strict=True):
        assert relative_error(ours, expected) < 1e-5


def test_eight_threads_share_a_cold_model(quantize):
    model, barrier = quantize(mlp()), threading.Barrier(8, timeout=60)
    inputs = [torch.randn(1 + 9 * index, 33) for index in range(8)]

    def run(index, wait):
        with torch.autocast("cpu", enabled=index % 2 == 1):
            wait()
            return [model(inputs[index]) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(8), [barrier.wait] * 8))
    serial = [run(index, lambda: None) for index in range(8)]
    torch.testing.assert_close(results, serial, rtol=0, atol=0)


def test_a_forked_child_runs_after_its_parent_used_threads(precision, set_threads, forked):
    set_threads(2)
    layer, x = mixprec.quantize(nn.Linear(256, 256), precision), torch.randn(256, 256)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(forked(layer, x), expected, rtol=1e-2, atol=1e-2)


RELOAD = """
import sys, safetensors.torch, torch, mixprec
from torch import nn
for precision in "int8", "fp8":
    for suffix, load in ("pt", torch.load), ("safetensors", safetensors.torch.load_file):
        model = nn.Sequential(nn.Linear(33, 48), nn.ReLU(), nn.Linear(48, 10))
        state = load(f"{sys.argv[1]}/{precision}.{suffix}")
        mixprec.quantize(model, precision).load_state_dict(state)
        assert all(x.flatten().view(torch.uint8).equal(state[key].flatten().view(torch.uint8))
                   for key, x in model.state_dict().items())
        input, outputs = torch.load(f"{sys.argv[1]}/{precision}.expected")
        for backend, expected in outputs.items():
            mixprec.set_backend(backend)
            print(model(input).equal(expected))
"""


def test_a_saved_state_serves_every_backend_in_a_new_process(tmp_path):
    x = torch.randn(20, 33)
    for precision in TOLERANCE:
        model = quantized_copy(mlp(), precision, "static", x)
        model(x)
        torch.save(model.state_dict(), tmp_path / f"{precision}.pt")
        safetensors.torch.save_file(model.state_dict(), tmp_path / f"{precision}.safetensors")
        outputs = {}
        try:
            for backend in mixprec.backends()[0], "portable":
                mixprec.set_backend(backend)
                outputs[backend] = model(x).detach()
        finally:
            mixprec.set_backend(None)
        torch.save((x, outputs), tmp_path / f"{precision}.expected")
    output = python_output("-c", RELOAD, tmp_path, MIXPREC_BACKEND="portable")
    assert output.split() == ["True"] * 4 * len(outputs)


def test_compiled_code_that_builds_modules_is_not_disturbed():
    """Quantizing installs a hook that every module of the process then passes through."""
    mixprec.quantize(nn.Linear(4, 4))
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def run(x):
        return nn.Sequential(layer, nn.ModuleDict({"act": nn.ReLU()})["act"])(x)

    assert torch.equal(torch.compile(run, backend="eager", fullgraph=True)(x), run(x))
