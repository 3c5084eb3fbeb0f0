import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import batch, mlp
from support.same import assert_same, cloned_state

RECIPE = mixprec.DelayedScaling(amax_history_len=2)
REGIONS = {
    "none": contextlib.nullcontext(),
    "bf16": mixprec.autocast("bf16"),
    "fp8": mixprec.autocast("fp8"),
    "delayed": mixprec.autocast("fp8", recipe=RECIPE),
    "calibrating": mixprec.autocast("fp8", recipe=RECIPE, calibrating=True),
    "off": mixprec.autocast(enabled=False),
}


@pytest.fixture(params=[True, False], ids=["reentrant", "non-reentrant"])
def recomputed(request):
    return lambda function, x: checkpoint(function, x, use_reentrant=request.param)


def assert_checkpointing_changes_nothing(recomputed, step, recipe=None):
    """``step(model, x, call)`` runs forward and backward, and returns the output."""

    def trace(call):
        model = mixprec.convert(mlp(), "fp8" if recipe else "fp16", recipe)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        seen = []
        for index in range(3):
            x = (batch(index) * (1 + index)).requires_grad_()
            optimizer.zero_grad()
            output = step(model, x, call)
            optimizer.step()
            seen.append([output, x.grad, [p.grad for p in model.parameters()], cloned_state(model)])
        return seen

    assert_same(trace(recomputed), trace(lambda function, x: function(x)))


def backward(output):
    output.float().square().sum().backward()
    return output


@pytest.mark.parametrize("recipe", [None, RECIPE])
@pytest.mark.parametrize("region", REGIONS)
def test_backward_outside_the_region(recomputed, region, recipe):
    def step(model, x, call):
        with REGIONS[region]:
            y = call(model, x)
        with torch.no_grad():
            model(x)
        return backward(y)

    assert_checkpointing_changes_nothing(recomputed, step, recipe)


def test_backward_inside_another_region(recomputed):
    def step(model, x, call):
        y = call(model, x)
        with REGIONS["fp8"]:
            return backward(y)

    assert_checkpointing_changes_nothing(recomputed, step)


def test_two_settings_before_one_backward(recomputed):
    def step(model, x, call):
        with REGIONS["fp8"]:
            y = call(model, x)
        return backward(y + call(model, x * 2))

    assert_checkpointing_changes_nothing(recomputed, step)


def test_one_layer_in_and_out_of_a_region_inside_the_checkpoint(recomputed):
    def step(model, x, call):
        with REGIONS["fp8"]:
            y = call(lambda x: model(x) + REGIONS["off"](model)(x), x)
        return backward(y)

    assert_checkpointing_changes_nothing(recomputed, step)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(recomputed):
    def step(model, x, call):
        def block(x):
            hidden = call(model[:2], x)
            with REGIONS["off"]:
                return call(model[2], hidden).tanh()

        with REGIONS["fp8"]:
            y = call(block, x)
        return backward(y)

    assert_checkpointing_changes_nothing(recomputed, step)


def test_backward_in_another_thread(recomputed):
    def step(model, x, call):
        with REGIONS["fp8"]:
            y = call(model, x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(backward, y).result()

    assert_checkpointing_changes_nothing(recomputed, step)


@pytest.mark.parametrize("exact_forward", [True, False])
def test_exact_flag_is_replayed(recomputed, exact_forward):
    torch.manual_seed(0)
    model = mixprec.convert(nn.Sequential(nn.Linear(256, 256), nn.Tanh()), "bf16")

    outputs = []
    model[0].register_forward_hook(lambda _, args, output: outputs.append(output))
    with mixprec.exact() if exact_forward else contextlib.nullcontext():
        y = recomputed(model, batch(rows=128, features=256).requires_grad_())
    with contextlib.nullcontext() if exact_forward else mixprec.exact():
        backward(y)
    first, again = outputs
    assert_same(again, first)


def test_any_number_of_settings_may_wait_for_their_backward(recomputed):
    def step(model, x, call):
        outputs = []
        for region in ("fp8", "none", "off") * 2:
            with REGIONS[region]:
                outputs.append(call(model, x))
        return [backward(output) for output in outputs]

    assert_checkpointing_changes_nothing(recomputed, step)


def test_one_layer_in_and_out_of_exact(recomputed):
    model, outputs = mixprec.convert(nn.Linear(256, 256), "bf16"), []
    model.register_forward_hook(lambda _, args, output: outputs.append(output))
    x = batch(rows=128, features=256).requires_grad_()
    backward(recomputed(lambda x: (model(x) + mixprec.exact()(model)(x)).tanh(), x))
    assert_same(outputs[2:], outputs[:2])
