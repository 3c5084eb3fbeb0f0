"""Ctrl-C or a failed allocation at any line leaves a call undone or done, and nothing between."""

import copy

import pytest
import torch
from torch import nn, optim

import mixprec
from mixprec.compat import ipex
from support.interrupts import interrupted, interrupted_per_line
from support.one_rank import halving, one_rank
from support.same import assert_same, cloned_state

STORAGES = [{}, {"dtype": "fp16", "fp32_gradients": True}, {"stochastic_rounding": True}]


class Plain(optim.Adam):
    """It has no fused update."""


def momentum(parameters, lr):
    return optim.SGD(parameters, lr, momentum=0.9, dampening=0.5)


def fresh(kind=optim.Adam, norm=False, bias=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3, bias=bias), *[nn.LayerNorm(3, bias=False)] * norm)
    return give_gradients(model), kind(model.parameters(), lr=0.01)


def give_gradients(model, scale=1):
    for parameter in model.parameters():
        parameter.grad = None
        (parameter * torch.tensor([1.0, -2.0, 0.5]) * scale).sum().backward()
    return model


def outcome(model, optimizer, *_):
    """Everything that training goes on from, as plain values."""
    held = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert set(held) <= set(map(id, model.parameters()))
    saved = optimizer.state_dict()
    return (
        {key: value.tolist() for key, value in model.state_dict().items()},
        [(p.dtype, p.tolist(), p.grad is None or p.grad.tolist()) for p in model.parameters()],
        {
            (index, key): torch.as_tensor(value).tolist()
            for index, state in saved["state"].items()
            for key, value in state.items()
        },
        copy.deepcopy(saved["param_groups"]),
    )


def step(run):
    run[1].step()


def check_all_or_nothing(make, call, then=step, error=KeyboardInterrupt, runs=interrupted):
    reference = make()
    before = outcome(*reference)
    call(reference)
    after = outcome(*reference)
    then(reference)
    end = outcome(*reference)
    assert before != after != end
    for run in runs(make, call, error):
        if outcome(*run) == before:
            call(run)
        assert outcome(*run) == after
        then(run)
        assert outcome(*run) == end


@pytest.mark.parametrize("options", STORAGES)
def test_master_weights(options):
    def call(run):
        mixprec.master_weights(*run, **options)

    check_all_or_nothing(
        lambda: fresh(bias=not options), call, lambda run: (call(run), step(run)), MemoryError
    )


@pytest.mark.parametrize(
    ("kind", "norm", "options"),
    [
        (momentum, False, {}),
        (optim.Adam, True, {"stochastic_rounding": True}),
        (optim.Adam, True, {"dtype": "fp16"}),
        (Plain, False, {}),
    ],
)
def test_a_step(kind, norm, options):
    check_all_or_nothing(lambda: mixprec.master_weights(*fresh(kind, norm), **options), step)


def test_a_step_with_a_closure_stays_attached():
    def make():
        return mixprec.master_weights(*fresh(Plain, norm=True))

    def call(run):
        run[1].step(lambda: 0.0)

    check_all_or_nothing(make, call)


def test_a_step_that_cannot_allocate_changes_nothing(monkeypatch):
    run = mixprec.master_weights(*fresh(optim.Adam, norm=True))
    before = outcome(*run)
    monkeypatch.setattr("mixprec._optim.fused.allocate_like", lambda *_: torch.empty(2**60))
    with pytest.raises(RuntimeError, match="allocate"):
        step(run)
    assert outcome(*run) == before


def test_add_param_group():
    def make():
        model, _ = fresh(bias=True)
        return mixprec.master_weights(model, optim.Adam([model[0].weight]))

    def call(run):
        run[1].add_param_group({"params": run[0][0].bias})

    reference = make()
    call(reference)
    step(reference)
    for run in interrupted(make, call):
        assert_same(cloned_state(run[0]), cloned_state(fresh(bias=True)[0]))
        call(run)
        step(run)
        assert outcome(*run) == outcome(*reference)


def test_loading_an_optimizer():
    trained = fresh()
    step(trained)

    def call(run):
        run[1].load_state_dict(copy.deepcopy(trained[1].state_dict()))

    check_all_or_nothing(
        lambda: mixprec.master_weights(*fresh()), call, lambda run: (call(run), step(run))
    )


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_loading_a_model(dtype):
    old, new = cloned_state(fresh()[0]), {"0.weight": torch.rand(3, 3)}

    def make():
        return mixprec.master_weights(*fresh(), dtype)[0]

    for model in interrupted(make, lambda model: model.load_state_dict(new)):
        assert all(v.equal(old[key]) or v.equal(new[key]) for key, v in cloned_state(model).items())
        model.load_state_dict(new)
        assert_same(cloned_state(model), new)


def test_going_back_to_fp32():
    def make():
        return mixprec.master_weights(*fresh())[0]

    expected = cloned_state(fresh()[0])
    for model in interrupted(make, lambda model: model.float()):
        assert_same(cloned_state(model), expected)
        assert_same(dict(model.float().named_parameters()), expected)


def test_a_wrapper_goes_on_averaging():
    def make():
        wrapper = halving(nn.Linear(1, 1, bias=False))
        return wrapper, optim.SGD(wrapper.parameters())

    runs = interrupted_per_line(
        make, lambda run: mixprec.master_weights(*run), within=("_optim/ddp", "_torch/ddp")
    )
    with one_rank():
        for wrapper, optimizer in runs:
            mixprec.master_weights(wrapper, optimizer)
            wrapper(torch.ones(1, dtype=torch.bfloat16)).backward()
            assert wrapper.module.weight.grad.item() == 0.5


def scaled():
    model, optimizer = mixprec.master_weights(*fresh(momentum), "fp16")
    scaler = mixprec.GradScaler(init_scale=0.25, growth_interval=1)
    return give_gradients(model, scaler.scale(torch.ones(()))), optimizer, scaler


def test_unscaling_happens_once():
    check_all_or_nothing(
        scaled, lambda run: run[2].unscale_(run[1]), lambda run: run[2].step(run[1])
    )


@pytest.mark.parametrize("new_gradients", [False, True])
def test_a_scaled_step_is_finished_or_given_up(new_gradients):
    def call(run):
        run[2].minimize(run[1])

    ends, reference = [], scaled()
    for _ in range(2):
        call(reference)
        ends.append(outcome(*reference)[0])
        give_gradients(reference[0], reference[2].scale(torch.ones(())))
    for run in interrupted_per_line(scaled, call):
        model, _, scaler = run
        stepped = outcome(*run)[0] == ends[0]
        if new_gradients:
            give_gradients(model, scaler.scale(torch.ones(())))
            call(run)
            assert outcome(*run)[0] == ends[stepped]
        elif scaler.get_scale() == 0.25:
            call(run)
            assert (outcome(*run)[0], scaler.get_scale()) == (ends[0], 0.5)


def test_ipex_optimize_in_place():
    def call(run):
        ipex.optimize(run[0], torch.bfloat16, run[1], inplace=True)

    def make():
        model = give_gradients(nn.Linear(3, 1, bias=False).apply(lambda m: nn.init.eye_(m.weight)))
        return model, optim.SGD(model.parameters(), 0.01)

    check_all_or_nothing(make, call, lambda run: (call(run), step(run)), runs=interrupted_per_line)


def test_ipex_optimize_for_inference_in_place():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2)).eval()
        model[1].running_var.fill_(4)
        return model

    def call(model):
        return ipex.optimize(model, torch.bfloat16, inplace=True)

    expected = cloned_state(call(make()))
    for model in interrupted_per_line(make, call):
        assert_same(cloned_state(call(model)), expected)
