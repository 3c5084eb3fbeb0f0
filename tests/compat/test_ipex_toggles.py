import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from mixprec.compat import ipex
from support.contract import relative_error
from support.process import python_output

pytestmark = pytest.mark.usefixtures("fresh_toggles")

FLAGS = {
    "mix_bf16_fp32": False,
    "mix_int8_fp32": False,
    "int8_calibration": False,
    "jit_opt": True,
    "auto_dnnl": True,
}


def state():
    return [getattr(ipex, f"get_{name}")() for name in (*FLAGS, "train")]


def rounded(tensor):
    return tensor.detach().bfloat16().double()


@pytest.mark.parametrize("home", [ipex, ipex.core])
@pytest.mark.parametrize("name", FLAGS)
def test_each_flag_is_independent_and_in_both_places(home, name):
    before = state()
    assert before == [*FLAGS.values(), False]
    for verb, value in (("enable", True), ("disable", False)):
        getattr(home, f"{verb}_{name}")()
        assert getattr(ipex.core, f"get_{name}")() is value
        assert sum(a != b for a, b in zip(state(), before, strict=True)) == (value != FLAGS[name])


LAYERS = {
    "linear": (lambda: nn.Linear(33, 10), (2, 7, 33)),
    "no bias": (lambda: nn.Linear(33, 10, bias=False), (33,)),
    "one input": (lambda: nn.Linear(1, 10), (5, 1)),
    "conv1d": (lambda: nn.Conv1d(3, 5, 3), (2, 3, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), (2, 4, 9, 9)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, groups=8), (2, 8, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 5, 3, stride=2), (2, 3, 5, 5)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_bf16_rounds_the_operands_of_all_three_products(kind):
    build, shape = LAYERS[kind]
    layer, x = build(), torch.randn(shape, requires_grad=True)
    exact, exact_x = copy.deepcopy(layer).double(), rounded(x).requires_grad_()
    exact.weight.data = rounded(layer.weight)
    expected, stock = exact(exact_x), layer(x)
    gradient = torch.randn_like(stock)
    expected.backward(rounded(gradient))
    ipex.enable_auto_mix_precision(torch.bfloat16, train=True)
    with mixprec.exact():
        y = layer(x)
        y.backward(gradient)
    assert y.dtype == layer.weight.dtype == torch.float32
    assert relative_error(y, expected) < 1e-6 < 1e-4 < relative_error(y, stock)
    assert relative_error(x.grad, exact_x.grad) < 1e-6
    assert relative_error(layer.weight.grad, exact.weight.grad) < 1e-6
    ipex.enable_auto_mix_precision(None)
    assert torch.equal(layer(x), stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_toggles_reach_every_thread_and_yield_to_autocast_blocks(dtype):
    layer, x = nn.Linear(64, 8), torch.randn(4, 64)
    converted = mixprec.convert(copy.deepcopy(layer), "fp16")
    frozen = mixprec.quantize(copy.deepcopy(layer), "fp8")
    stock, own, elsewhere = layer(x), [converted(x), frozen(x)], []
    with ipex.AutoMixPrecision(ipex.AmpConf(dtype)):
        thread = threading.Thread(target=lambda: elsewhere.append(layer(x)))
        thread.start()
        thread.join()
        assert torch.equal(elsewhere[0], layer(x))
        assert 1e-4 < relative_error(layer(x), stock) < 0.02
        assert all(map(torch.equal, own, [converted(x), frozen(x)]))
        for block in (torch.autocast("cpu", enabled=False), mixprec.autocast(enabled=False)):
            with block:
                assert torch.equal(layer(x), stock)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(torch.randn(4, 63))
        ipex.disable_auto_dnnl()
        assert torch.equal(layer(x), stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_fused_transformer_layer_follows(dtype):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    stock = layer(x)
    with ipex.AutoMixPrecision(ipex.AmpConf(dtype)), torch.no_grad():
        assert 1e-4 < relative_error(layer(x), stock) < 0.02
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(reentrant):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    x = torch.randn(4, 8, requires_grad=True)
    ipex.enable_mix_bf16_fp32()
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


def test_rotary_positions_and_dot_products_stay_exact():
    frequencies, positions = torch.rand(1, 8, 1), torch.arange(2000.0).view(1, 1, -1)
    vector = torch.randn(100)
    expected = vector @ vector
    ipex.enable_mix_bf16_fp32()
    assert torch.equal(frequencies @ positions, frequencies * positions)
    assert vector @ vector == expected


def test_accelerate_and_the_toggle_end_in_any_order():
    x, w = torch.randn(4, 16), torch.randn(4, 16)
    stock = F.linear(x, w)
    with mixprec.accelerate(force=True):
        assert torch.equal(F.linear(x, w), stock)
        ipex.enable_mix_bf16_fp32()
    assert not torch.equal(F.linear(x, w), stock)


def test_blocks_nest_and_restore_after_an_error():
    ipex.enable_auto_mix_precision(train=True)
    before = state()
    block = ipex.AutoMixPrecision(ipex.AmpConf(torch.int8), running_mode="calibration")
    with pytest.raises(KeyError), block, block:
        assert ipex.get_auto_mix_precision() == torch.int8
        assert (ipex.get_int8_calibration(), ipex.get_train()) == (True, False)
        assert (
            ipex.AutoMixPrecision(ipex.AmpConf(torch.float32))(ipex.get_auto_mix_precision)()
            is None
        )
        raise KeyError
    assert state() == before
    ipex.core.set_execution_mode(train=False)
    assert not ipex.get_train()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ipex.AutoMixPrecision(torch.int8, "training").__enter__(), AssertionError, "int8"),
        (lambda: ipex.AutoMixPrecision(ipex.AmpConf(), "eval"), ValueError, "running_mode"),
        (lambda: ipex.enable_auto_mix_precision("bf16"), TypeError, "mixed_dtype"),
        (lambda: ipex.enable_auto_mix_precision(torch.int8, True, "absent"), OSError, "absent"),
        (lambda: ipex.set_execution_mode("inference"), TypeError, "train"),
        (lambda: ipex.core.get_int8_configures(), RuntimeError, "calibration"),
        (lambda: ipex.core.load_indicators_file("a.json"), ValueError, "list or object"),
    ],
)
def test_a_bad_call_changes_nothing(call, error, words):
    before = state()
    with pytest.raises(error, match=words):
        call()
    assert state() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.int8, "int8")])
def test_report_says_what_ran(dtype, name, mode):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    with ipex.AutoMixPrecision(ipex.AmpConf(dtype)), mode():
        report = mixprec.report(model, torch.randn(2, 2, 4, 4))
        assert f"{name} toggle is on" in mixprec.report(model)["0"].note
    assert [row.precision for row in report] == [name, name]
    assert all(f"{name} toggle" in row.note for row in report)
    assert [op.precision for op in report.ops] == [name, "fp32", name]


def test_importing_patches_nothing_and_toggles_leave_no_trace():
    script = """
import torch
def seen():
    kernels = map(torch._C._dispatch_dump, ["aten::mm", "aten::linear"])
    return [torch.jit.trace, torch.jit.script, *kernels]
stock = seen()
from mixprec.compat import ipex
assert seen() == stock
with ipex.AutoMixPrecision(torch.int8):
    assert seen() != stock
print(seen() == stock)
"""
    assert python_output("-c", script) == "True\n"
