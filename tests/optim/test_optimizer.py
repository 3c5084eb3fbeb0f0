"""Whatever users attach to an optimizer still works."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim

import mixprec
from optim.common import loss_of, mlp, setup, train
from support.one_rank import one_rank
from support.same import assert_same, cloned_state

BOTH_PATHS = pytest.mark.parametrize("fused", [True, False])


def test_the_same_objects_come_back():
    model = mlp()
    parameters, optimizer = list(model.parameters()), optim.Adam(model.parameters())
    assert mixprec.master_weights(model, optimizer, exclude="3") == (model, optimizer)
    assert isinstance(optimizer, optim.Adam)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    paths = optimizer.update_paths()
    assert [paths[f"{layer}.weight"] for layer in (0, 1, 3)] == [
        "fused",
        "stock: it belongs to a normalisation layer",
        "stock: it is excluded",
    ]
    assert [p.dtype for p in parameters] == [torch.bfloat16] * 2 + [torch.float32] * 4


def test_a_subclass_keeps_its_own_step():
    class Lazy(optim.SGD):
        def step(self, closure=None, *, answer):
            return answer

    _, optimizer = setup(Lazy)
    assert optimizer.step(answer=42) == 42
    assert optimizer.update_paths()["0.bias"] == "general: Lazy has no fused update"


def test_a_subclass_keeps_its_own_private_names():
    class Own(optim.SGD):
        _plan = _jobs = _parameters = _obstacle = _stock_class = _start_masters = "mine"

        def _step(self, closure):
            return super().step(closure)

        def step(self, closure=None):
            return self._step(closure)

    (model, optimizer), reference = setup(Own), setup(optim.SGD, fused=False)
    train(model, optimizer, range(2))
    train(*reference, range(2))
    assert_same(cloned_state(model), cloned_state(reference[0]))
    added = {*vars(optimizer), *vars(type(optimizer).__mro__[1])} - {*dir(Own(mlp().parameters()))}
    assert {name for name in added if not name.startswith(("_mp_", "__"))} == {
        "update_paths",
        "_step_supports_amp_scaling",  # torch's own
    }


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers(scheduler_first):
    model = nn.ParameterList([torch.ones(3)])
    optimizer = optim.SGD(model.parameters(), 2**-12)
    if not scheduler_first:
        mixprec.master_weights(model, optimizer)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mixprec.master_weights(model, optimizer)
    model[0].grad = torch.ones_like(model[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            optimizer.step()
            scheduler.step()
    assert_same(cloned_state(model)["0"], torch.full((3,), 1 - 1.75 * 2**-12))


@BOTH_PATHS
def test_hooks_run_once_and_see_the_real_parameters(fused):
    model, seen = mlp(), []
    optimizer = optim.Adam(model.parameters())

    def look(optimizer, *_):
        assert optimizer.param_groups[0]["params"][0] is model[0].weight
        seen.append(cloned_state(model))

    optimizer.register_step_pre_hook(look)
    mixprec.master_weights(model, optimizer, fused=fused)
    optimizer.register_step_post_hook(look)
    optimizer.register_load_state_dict_pre_hook(look)
    optimizer.register_load_state_dict_post_hook(look)
    train(model, optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(seen, [cloned_state(mlp())] + [cloned_state(model)] * 3)


@BOTH_PATHS
def test_a_closure_may_clip_and_leave_a_parameter_unused(fused):
    model = nn.ParameterList([torch.ones(4), torch.full((4,), 1.001)])
    optimizer = optim.SGD(model.parameters(), 1.0, momentum=0.5, weight_decay=2**-12)
    mixprec.master_weights(model, optimizer, fused=fused)

    def closure():
        (model[0] * 64).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return "loss"

    assert optimizer.step(closure) == "loss"
    assert_same(
        cloned_state(model), {"0": torch.full((4,), 0.5 - 2**-12), "1": torch.full((4,), 1.001)}
    )
    assert model[1] not in optimizer.state


def test_a_closure_that_raises_leaves_all_in_order():
    model, optimizer = setup(optim.RMSprop)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight
    assert_same(cloned_state(model), cloned_state(mlp()))


def test_frozen_weights_are_untouched():
    model = mlp()
    model[0].requires_grad_(False)
    _, optimizer = mixprec.master_weights(model, optim.AdamW(model.parameters(), weight_decay=1))
    train(model, optimizer, range(3))
    assert_same(model[0].weight, mlp()[0].weight)
    assert model[0].weight.grad is None
    assert model[0].weight not in optimizer.state
    assert not torch.equal(cloned_state(model)["3.weight"], mlp()[3].weight)


@pytest.mark.parametrize("second", ["group", "optimizer"])
def test_parameters_may_join_later(second):
    whole, reference = setup(optim.Adam)
    model = mlp()
    optimizers = [optim.Adam(model[:2].parameters(), lr=0.01)]
    mixprec.master_weights(model, optimizers[0])
    assert model[3].weight.dtype == torch.float32
    if second == "group":
        optimizers[0].add_param_group({"params": model[3].parameters()})
    else:
        optimizers += mixprec.master_weights(model, optim.Adam(model[3].parameters(), lr=0.01))[1:]
    loss_of(model).backward()
    for optimizer in optimizers:
        optimizer.step()
    train(whole, reference, range(1))
    assert_same(cloned_state(model), cloned_state(whole))


def test_state_and_gradients_from_before_carry_over():
    model = nn.Linear(5, 5, dtype=torch.bfloat16)
    optimizer = optim.Adagrad(model.parameters(), lr=0.25, initial_accumulator_value=3)
    before = model.bias.detach().float()
    model.bias.sum().backward()
    mixprec.master_weights(model, optimizer)
    optimizer.step()
    assert_same(cloned_state(model)["bias"], before - 0.125)


def test_a_step_between_forward_and_backward_is_noticed():
    model, optimizer = setup()
    train(model, optimizer, range(1))
    loss = loss_of(model)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@BOTH_PATHS
def test_delayed_scaling_rolls_at_each_step(fused):
    model, optimizer = setup(fused=fused)
    mixprec.convert(model, "fp8", mixprec.DelayedScaling(amax_history_len=8))
    train(model, optimizer, range(3))
    (history,) = [value for key, value in model[0].state_dict().items() if "history" in key]
    assert history.dtype == torch.float32
    assert history[0].count_nonzero() == 3


@BOTH_PATHS
def test_distributed_hooks_go_on_running(fused):
    model, optimizer = setup(fused=fused)
    calls = []

    def count(_, bucket):
        calls.append(bucket.is_last())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    with one_rank():
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped.register_comm_hook(None, count)
        train(wrapped, optimizer, range(3))
        mixprec.master_weights(wrapped, optimizer, fused=fused)
        train(wrapped, optimizer, range(3))
    assert sum(calls) == 6


def test_a_model_cast_back_to_fp32_trains_on():
    model, optimizer = setup()
    train(model, optimizer, range(2))
    before = cloned_state(model.float())
    train(model, optimizer, range(2))
    assert "changed to torch.float32" in optimizer.update_paths()["0.weight"]
    assert 0 < (model[0].weight - before["0.weight"]).abs().max() < 0.03


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dtype": torch.float32}, ValueError, "dtype"),
        ({"dtype": "fp8"}, ValueError, "dtype"),
        ({"optimizer": "adam"}, TypeError, "optimizer"),
        ({"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, ValueError, "none of the model"),
        ({"model": nn.LazyLinear(3)}, ValueError, "not initialised"),
        ({"model": nn.Linear(1, 1, device="meta")}, ValueError, "CPU"),
        ({"exclude": "head"}, ValueError, "matches no layer"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"fp32_gradients": "no"}, TypeError, "fp32_gradients"),
    ],
)
def test_bad_arguments_change_nothing(change, error, message):
    model = mlp()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(error, match=message):
        mixprec.master_weights(**{"model": model, "optimizer": optimizer} | change)
    assert type(optimizer) is optim.SGD
    assert_same(dict(model.named_parameters()), dict(mlp().named_parameters()))


def test_a_second_call_must_agree_with_the_first():
    model, optimizer = setup()
    twin = copy.deepcopy(model)
    with pytest.raises(ValueError, match="already has a master"):
        mixprec.master_weights(model, optimizer, torch.float16)
    assert_same(cloned_state(model), cloned_state(twin))
