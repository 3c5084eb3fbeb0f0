import copy
import json

import pytest
import torch
from torch import nn, optim

import mixprec
from optim.common import loss_of, mlp, setup
from support.process import ROOT
from support.same import assert_same, cloned_state

PADDLE = json.loads((ROOT / "tests/data/paddle-3.3.1-gradscaler.json").read_text())
OUR_NAMES = {
    "init_loss_scaling": "init_scale",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "incr_every_n_steps": "growth_interval",
    "decr_every_n_nan_or_inf": "backoff_interval",
    "use_dynamic_loss_scaling": "dynamic",
}


def backward(scaler, weight, kind="finite"):
    weight.grad = None
    slope = 0.5 if kind == "finite" else float(kind)
    scaler.scale((weight * torch.tensor([slope, 1.0])).sum()).backward()


def two_weights():
    weight = nn.Parameter(torch.ones(2))
    return weight, optim.SGD([weight], lr=0.125)


@pytest.mark.filterwarnings("ignore:the loss scale has left")
@pytest.mark.parametrize("name", PADDLE["cases"])
def test_it_repeats_paddles_runs(name):
    case = PADDLE["cases"][name]
    settings = {OUR_NAMES[key]: value for key, value in case["kwargs"].items()}
    scaler = mixprec.GradScaler(**settings)
    weight, optimizer = two_weights()
    for step in case["steps"]:
        backward(scaler, weight, step["grad"])
        if case["api"] == "minimize":
            scaler.minimize(optimizer)
        else:
            scaler.step(optimizer)
            scaler.update()
        state = scaler.state_dict()
        assert state["scale"] == float(step["scale"])
        assert state["_growth_tracker"] == step["incr_count"]
        assert state["_backoff_tracker"] == step["decr_count"]
        assert weight.tolist() == pytest.approx(step["w"], abs=1e-6)
        scaler = mixprec.GradScaler()  # Every step also resumes from a checkpoint.
        scaler.load_state_dict(state)


@pytest.mark.parametrize("kinds", [("inf", "finite"), ("finite", "inf")])
def test_an_overflow_in_either_optimizer_counts(kinds):
    scaler, weights = mixprec.GradScaler(init_scale=1024), []
    for kind in kinds:
        weight, optimizer = two_weights()
        backward(scaler, weight, kind)
        scaler.step(optimizer)
        weights.append(weight)
    scaler.update()
    assert scaler.get_scale() == 512
    expected = PADDLE["other"]["two_optimizers_{}_then_{}".format(*kinds)]["w"]
    assert [weight.tolist() for weight in weights] == expected


@pytest.mark.parametrize(
    "calls", ["unscale__then_unscale_", "step_then_unscale_", "step_then_step"]
)
def test_calls_out_of_order(calls):
    scaler, (weight, optimizer) = mixprec.GradScaler(), two_weights()
    backward(scaler, weight)
    first, second = (getattr(scaler, name) for name in calls.split("_then_"))
    first(optimizer)
    with pytest.raises(RuntimeError) as error:
        second(optimizer)
    assert f"RuntimeError: {error.value}" == PADDLE["other"][calls]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("scaler_class", "options"),
    [
        (mixprec.GradScaler, None),
        (mixprec.GradScaler, {"dtype": torch.float16}),
        (mixprec.GradScaler, {"stochastic_rounding": True}),
        (torch.amp.GradScaler, {}),
        (torch.amp.GradScaler, {"dtype": torch.float16, "fp32_gradients": True}),
    ],
)
def test_a_bad_step_changes_no_weight_or_state(scaler_class, options, bad):
    model, scaler = mlp(), scaler_class("cpu", init_scale=256.0)
    optimizer = optim.AdamW(model.parameters(), fused=True)
    if options is not None:
        mixprec.master_weights(model, optimizer, **options)
    for spoiled in (True, False, True):
        weights, state = cloned_state(model), copy.deepcopy(optimizer.state_dict())
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if spoiled:
            model[3].bias.grad[1] = bad
        scaler.step(optimizer)
        scaler.update()
        if spoiled:
            assert_same(cloned_state(model), weights)
            assert_same(optimizer.state_dict()["state"], state["state"])
            assert optimizer.state_dict()["param_groups"] == state["param_groups"]
        else:
            assert not torch.equal(cloned_state(model)["0.weight"], weights["0.weight"])
    assert scaler.get_scale() == 64


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_too_small_for_fp16_reach_the_masters(set_to_none):
    model, scaler = nn.ParameterList([torch.zeros(3)]), mixprec.GradScaler()
    _, optimizer = mixprec.master_weights(model, optim.SGD(model.parameters(), 1), torch.float16)
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        scaler.scale(model[0].float().sum() * 2.0**-30).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.minimize(optimizer)
    assert_same(cloned_state(model)["0"], torch.full((3,), -(2.0**-29)))


@pytest.mark.parametrize(("scale", "slope", "end"), [(64, 0.5, 0.5), (0.25, 1e5, 1.0)])
def test_plain_fp16_parameters(scale, slope, end):
    weight, scaler = nn.Parameter(torch.ones(1).half()), mixprec.GradScaler(init_scale=scale)
    scaler.scale(weight.float().sum() * slope).backward()
    scaler.minimize(optim.SGD([weight], 1))
    assert weight.item() == end


def test_a_fixed_scale_needs_no_update_and_a_disabled_scaler_only_steps():
    for scaler in (mixprec.GradScaler(dynamic=False), mixprec.GradScaler(enabled=False)):
        weight, optimizer = two_weights()
        for _ in range(2):
            backward(scaler, weight)
            scaler.step(optimizer)
        assert weight.tolist() == [0.875, 0.75]


def test_a_scale_out_of_range_is_reported():
    scaler = mixprec.GradScaler(init_scale=2.0**126, growth_interval=1)
    weight, optimizer = two_weights()
    backward(scaler, weight)
    with pytest.warns(RuntimeWarning, match="left the range"):
        scaler.minimize(optimizer)


def test_a_closure_is_refused():
    with pytest.raises(RuntimeError, match="closure"):
        mixprec.GradScaler().step(setup()[1], lambda: 0.0)


@pytest.mark.parametrize(
    "bad",
    [
        {"device": "cuda"},
        {"init_scale": 0},
        {"init_scale": torch.nan},
        {"growth_factor": 1},
        {"backoff_factor": 1},
        {"growth_interval": 0},
        {"backoff_interval": 1.5},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        mixprec.GradScaler(**bad)
