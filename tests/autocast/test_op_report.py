import contextlib
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import mixprec
from layers.common import batch, dense, mlp
from support.interrupts import interrupted_per_line
from support.process import python_output


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def listed(result):
    return [(op.name, op.precision, op.calls, op.kernel is not None) for op in result.ops]


@pytest.mark.parametrize("converted", [False, True])
def test_ops_are_listed_with_their_precision(converted):
    model = nn.Sequential(*mlp(), nn.Softmax(1), Calls(lambda x: x.matmul(torch.eye(5))))
    if converted:
        mixprec.convert(model, "fp8")
    with mixprec.autocast("bf16", deny=["matmul"]):
        result = mixprec.report(model, batch())
    assert listed(result) == [
        ("linear", "bf16", 2, True),
        ("tanh", "bf16", 1, False),
        ("softmax", "fp32", 1, False),
        ("eye", "fp32", 1, False),
        ("matmul", "fp32", 1, False),
    ]
    assert "softmax  fp32" in str(result.ops)
    assert "2 of 2 layers" in str(result)
    assert result.first_non_finite is None


def test_ops_outside_regions():
    with mixprec.accelerate(force=True):
        result = mixprec.report(mlp().bfloat16(), batch().bfloat16())
    assert listed(result) == [("addmm", "bf16", 2, True), ("tanh", "bf16", 1, False)]
    assert (result["0"].precision, result["0"].skipped) == ("bf16", None)
    direct = Calls(lambda x: torch.ops.mp.fp8_linear(x, x))
    assert listed(mixprec.report(direct, batch())) == [("linear", "fp8", 1, True)]


@pytest.mark.parametrize("inputs", [[], [batch()]])
def test_unconverted_calls_under_delayed_scaling(inputs):
    model = mixprec.convert(mlp(), "bf16", include="0")
    with mixprec.autocast("fp8", recipe=mixprec.DelayedScaling()):
        converted, stock = mixprec.report(model, *inputs)
    assert (converted.precision, converted.note) == ("fp8", None)
    assert stock.precision == "fp8"
    assert "current scaling" in stock.note


def test_a_denied_converted_layer_is_reported_as_stock():
    with mixprec.autocast("fp8", deny=["linear"]):
        (row,) = mixprec.report(mixprec.convert(dense(), "bf16"), batch())
    assert (row.precision, row.kernel, row.error) == ("stock", None, 0)


@pytest.mark.parametrize("converted", [False, True])
def test_the_first_overflow_is_named(converted):
    model = nn.Sequential(nn.Identity(), nn.Linear(12, 5), nn.Softmax(1))
    nn.init.constant_(model[1].weight, 1e3)
    if converted:
        mixprec.convert(model, "fp16")
    with mixprec.autocast("fp16"):
        result = mixprec.report(model, torch.full((2, 12), 1e3))
    assert str(result).endswith("first infinity: produced by linear in 1, in fp16")


def test_masks_are_not_blamed_but_in_place_calls_and_bad_inputs_are():
    def masked(x):
        return torch.empty_like(x).copy_(x).masked_fill(x < -1, -math.inf).softmax(1)

    assert mixprec.report(Calls(masked), batch()).first_non_finite is None
    found = mixprec.report(Calls(lambda x: (masked(x) - 2).sqrt_()), batch()).first_non_finite
    assert (found.op, found.value, found.produced) == ("sqrt_", "NaN", True)
    found = mixprec.report(mlp(), batch() * math.nan).first_non_finite
    assert (found.op, found.module, found.produced) == ("addmm", "0", False)


def test_the_module_is_known_after_a_caught_error_and_beside_another_thread():
    inside, done = threading.Event(), threading.Event()

    def waits(x):
        inside.set()
        return done.wait(10)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fails, self.waits = Calls(lambda x: 1 / 0), Calls(waits)

        def forward(self, x):
            with pytest.raises(ZeroDivisionError):
                self.fails(x)
            other = threading.Thread(target=self.waits, args=[x])
            other.start()
            inside.wait(10)
            y = Calls(torch.log)(-x.abs())  # A module that the model does not hold.
            done.set()
            other.join()
            return y

    found = mixprec.report(nn.Sequential(Model()), batch()).first_non_finite
    assert (found.op, found.module) == ("log", "0")


@pytest.mark.filterwarnings("error")
def test_watching_leaves_fused_paths_open_and_no_hook_or_warning_behind():
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    result = mixprec.report(torch.compile(block, backend="eager"), torch.randn(1, 3, 8))
    assert [op.name for op in result.ops] == ["transformer_encoder_layer_fwd"]
    assert not nn.modules.module._has_any_global_hook()


def test_a_layer_in_a_worker_thread_is_named():
    with ThreadPoolExecutor(1) as pool:
        model = Calls(lambda x: pool.submit(model.layer, x).result())
        model.layer = mixprec.convert(dense(), "fp16")
        assert mixprec.report(model, batch() * 1e9).first_non_finite.module == "layer"


def interrupt(x):
    raise KeyboardInterrupt


def test_the_module_is_known_after_a_caught_ctrl_c():
    def catches(x):
        with contextlib.suppress(KeyboardInterrupt):
            model[0].inner(x)
        return x

    model = nn.Sequential(Calls(catches))
    model[0].inner = Calls(interrupt)
    outer = Calls(lambda x: model(x).abs().neg().log())
    outer.model = model
    assert mixprec.report(outer, batch()).first_non_finite.module == ""


def test_ctrl_c_leaves_no_hook_or_filter_behind():
    filters = list(warnings.filters)
    with pytest.raises(KeyboardInterrupt):
        mixprec.report(nn.Sequential(Calls(interrupt)), batch())
    watched = "_tools/report/running_module"
    for _ in interrupted_per_line(nn.Tanh, lambda x: mixprec.report(x, batch()), within=watched):
        assert not nn.modules.module._has_any_global_hook()
        assert warnings.filters == filters


def test_a_warning_filter_that_the_model_adds_stays():
    mixprec.report(Calls(lambda _: warnings.simplefilter("ignore", BytesWarning)), batch())
    assert warnings.filters[0] == ("ignore", None, BytesWarning, None, 0)


def test_two_threads_may_report_on_one_model():
    first_inside, second_inside = threading.Event(), threading.Event()

    def meets(x):
        if first_inside.is_set():
            second_inside.set()
            first.result(10)
        else:
            first_inside.set()
            second_inside.wait(0.2)
        return x

    model = mixprec.convert(nn.Sequential(Calls(meets), dense()), "bf16")
    before = dict(vars(model[1]))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(mixprec.report, model, batch())
        first_inside.wait(10)
        second = mixprec.report(model, batch())
    assert first.result()["1"].calls == second["1"].calls == 1
    assert vars(model[1]).keys() == before.keys()


def test_a_model_may_be_the_first_in_its_process_to_compile():
    script = """
import torch, mixprec
model = torch.nn.Module()
model.forward = lambda x: torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos())
print(*(op.name for op in mixprec.report(model, torch.ones(2)).ops))
"""
    assert python_output("-c", script).split() == ["sum", "cond"]
