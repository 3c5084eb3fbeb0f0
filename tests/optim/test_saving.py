"""Checkpoints, copies, and weights that change behind the optimizer's back."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import mixprec
from optim import common
from optim.common import mlp, setup, train
from support.same import assert_same, cloned_state

CASES = [
    (optim.AdamW, {}),
    (optim.RMSprop, {}),
    (optim.Adagrad, {"dtype": torch.float16, "fp32_gradients": True}),
    (optim.Adam, {"stochastic_rounding": True, "seed": 5}),
    (optim.NAdam, {"stochastic_rounding": True}),
]
MASTERS = pytest.mark.parametrize("options", [{}, {"fused": False}, {"dtype": torch.float16}])


def assert_continued(path, model, optimizer):
    train(model, optimizer, range(10, 20))
    resumed = torch.load(path, weights_only=True)
    assert_same(resumed["model"], model.state_dict())
    assert_same(resumed["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(("kind", "options"), [*CASES, (optim.LBFGS, {})])
def test_resume_in_a_new_process_is_bit_identical(spawned, tmp_path, kind, options, model_first):
    model, optimizer = setup(kind, **options)
    train(model, optimizer, range(2 if kind is optim.LBFGS else 10))
    path = tmp_path / "checkpoint.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    spawned(common.resume, path, kind, options, model_first, torch.get_num_threads())
    assert_continued(path, model, optimizer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda made: pickle.loads(pickle.dumps(made))])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_copy_trains_alike_and_apart(kind, options, clone):
    made = setup(kind, **options)
    train(*made, range(3))
    before, twin = cloned_state(made[0]), clone(made)
    train(*twin, range(3))
    assert_same(cloned_state(made[0]), before)
    assert_same(cloned_state(clone(made[0])), before)
    train(*made, range(3))
    assert_same(cloned_state(twin[0]), cloned_state(made[0]))


def test_a_pickle_goes_on_in_a_new_process(spawned, tmp_path):
    made = setup()
    train(*made, range(3))
    spawned(common.unpickle, pickle.dumps(made), tmp_path / "end.pt", torch.get_num_threads())
    assert_continued(tmp_path / "end.pt", *made)


@MASTERS
def test_checkpoints_pass_between_plain_and_narrow(options):
    plain = mlp()
    stock = optim.AdamW(plain.parameters())
    model, optimizer = setup(**options)
    assert_same(cloned_state(model), cloned_state(plain))
    train(model, optimizer, range(3))
    plain.load_state_dict(model.state_dict())
    stock.load_state_dict(optimizer.state_dict())
    train(plain, stock, range(3))
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(stock.state_dict())
    assert_same(cloned_state(model), cloned_state(plain))
    assert_same(optimizer.state_dict()["state"], stock.state_dict()["state"])
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


@MASTERS
@pytest.mark.parametrize("how", ["load", "load a child", "load bf16", "copy", "data", "new data"])
def test_new_weights_win_over_old_masters(options, how):
    model, optimizer = setup(**options)
    train(model, optimizer, range(2))
    weight, new = model[0].weight, torch.randn(33, 9)
    new = new if how in ("load", "load a child") else new.bfloat16().to(weight.dtype)
    if how == "load a child":
        model[0].load_state_dict({"weight": new}, strict=False)
    elif how.startswith("load"):
        model.load_state_dict({"0.weight": new}, strict=False)
    elif how == "new data":
        weight.data = new.clone()
    else:
        (weight.data if how == "data" else weight.detach()).copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, range(1))
    assert_same(cloned_state(model)["0.weight"], new.float())


@MASTERS
def test_pruning_at_each_step_costs_the_other_weights_nothing(options):
    model = nn.ParameterList([torch.ones(1000)])
    _, optimizer = mixprec.master_weights(model, optim.SGD(model.parameters(), 2**-14), **options)
    kept = torch.rand(1000) < 0.2
    for _ in range(10):
        model[0].grad = torch.ones_like(model[0])
        optimizer.step()
        model[0].data.mul_(kept)
    assert_same(cloned_state(model)["0"], kept * (1 - 10 * 2**-14))


def test_a_load_that_does_not_fit_is_torchs_error():
    model, optimizer = setup()
    before = cloned_state(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"0.weight": torch.ones(9)}, strict=False)
    with pytest.raises(ValueError, match="parameter group"):
        optimizer.load_state_dict(optim.AdamW(model[0].parameters()).state_dict())
    assert_same(cloned_state(model), before)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_tied_weights_stay_tied(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def build():
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
        model[1].weight = model[0].weight
        return mixprec.master_weights(model, optim.SGD(model.parameters(), 0.5))

    model, optimizer = build()
    before = cloned_state(model)["0.weight"]
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    state = model.state_dict()
    assert state["0.weight"] is state["1.weight"]
    assert_same(state["0.weight"], before - 0.5 * model[0].weight.grad.float())
    safetensors.save_model(model, tmp_path / "tied")
    fresh, _ = build()
    safetensors.load_model(fresh, tmp_path / "tied")
    assert fresh[0].weight is fresh[1].weight
    assert_same(cloned_state(fresh), cloned_state(model))
