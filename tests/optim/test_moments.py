"""Adam's moments at 8 bits."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import mixprec
from support.contract import relative_error

SHAPES = (70, 301), (5,)


def start(kind=optim.AdamW, bits=8, **settings):
    torch.manual_seed(1)
    model = nn.ParameterList(torch.randn(shape) for shape in SHAPES)
    optimizer = kind(model.parameters(), **settings)
    return (
        (model, optimizer)
        if bits is None
        else mixprec.master_weights(model, optimizer, state_bits=bits)
    )


def run(model, optimizer, steps, gradient=lambda shape: torch.randn(shape) + 0.3):
    for step in steps:
        torch.manual_seed(step)
        for parameter in model:
            parameter.grad = gradient(parameter.shape).bfloat16().to(parameter.dtype)
        optimizer.step()
    return model.state_dict()["0"].clone(), optimizer.state_dict()["state"][0]


@pytest.mark.parametrize("settings", [{}, {"amsgrad": True, "weight_decay": 0.0}])
def test_it_follows_torch(backend, settings):
    before = start()[0].state_dict()["0"]
    (ours, state), (stock, exact) = (run(*start(bits=x, **settings), range(200)) for x in (8, None))
    assert relative_error(ours - before, (stock - before).double()) < 0.12
    assert state.keys() == exact.keys()
    assert abs(state["exp_avg_sq"].mean() / exact["exp_avg_sq"].mean() - 1) < 0.01


def test_a_moment_takes_a_byte():
    model, optimizer = start()
    run(model, optimizer, [0])
    assert sum(x.nbytes for x in optimizer.state[model[0]].values()) < 2.05 * model[0].numel()
    assert optimizer.state[model[1]]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("bits", [8, 32])
def test_the_state_may_hold_other_things(bits):
    model, optimizer = start(bits=bits)
    optimizer.add_param_group({"params": [other := torch.ones(1, requires_grad=True)]})
    optimizer.state["tokens"], other.grad = 5, torch.ones(1)
    run(model, optimizer, range(2))
    assert optimizer.state_dict()["state"]["tokens"] == 5


def test_an_assigned_moment_replaces_its_codes():
    model, optimizer = start()
    run(model, optimizer, range(2))
    optimizer.state[model[0]]["exp_avg"] = torch.zeros(SHAPES[0])
    state = run(model, optimizer, [2], torch.zeros)[1]
    assert not state["exp_avg"].any() and state["exp_avg_sq"].all()
    assert "exp_avg" not in optimizer.state[model[0]]


def test_decay_is_not_lost_to_rounding():
    model, optimizer = start()
    before = run(model, optimizer, [0])[1]["exp_avg_sq"]
    after = run(model, optimizer, range(300), torch.zeros)[1]["exp_avg_sq"]
    assert after.sum() / before.sum() == pytest.approx(0.999**300, rel=0.01)


def test_a_small_second_moment_is_never_zero():
    def gradient(shape):
        return torch.logspace(-18, 3, shape[-1]).expand(shape)

    before = start()[0].state_dict()["0"]
    after, state = run(*start(eps=1e-30, weight_decay=0.0), range(20), gradient)
    assert state["exp_avg_sq"].min() > 0 and (after - before).abs().max() < 2 * 20e-3


def test_resuming_and_threads_keep_the_bits(set_threads):
    model, optimizer = start()
    run(model, optimizer, range(5))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    pickled, loaded = pickle.loads(pickle.dumps((model, optimizer))), start()
    loaded[0].load_state_dict(saved[0])
    loaded[1].load_state_dict(saved[1])
    expected = run(model, optimizer, range(5, 9))
    for threads, pair in (1, pickled), (3, loaded):
        set_threads(threads)
        torch.testing.assert_close(run(*pair, range(5, 9)), expected, rtol=0, atol=0)


def test_states_pass_to_and_from_torch():
    ours, stock = start(), start(bits=None)
    run(*ours, range(5))
    for source, target in (ours, stock), (stock, ours):
        target[0].load_state_dict(source[0].state_dict())
        target[1].load_state_dict(copy.deepcopy(source[1].state_dict()))
        torch.testing.assert_close(run(*target, [7])[0], run(*source, [7])[0], rtol=0, atol=2e-4)
    assert "exp_avg_codes" in ours[1].state[ours[0][0]]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: model.float(),
        lambda model, optimizer: mixprec.master_weights(model, optimizer, fused=False),
        mixprec.master_weights,
    ],
)
def test_other_updates_go_on_from_the_codes(change):
    kept, changed = start(), start()
    run(*kept, range(5)), run(*changed, range(5))
    change(*changed)
    found, expected = run(*changed, [5])[1], run(*kept, [5])[1]
    assert 0 < relative_error(found["exp_avg"], expected["exp_avg"].double()) < 0.06
    assert "exp_avg" in changed[1].state[changed[0][0]]


def test_a_nan_stays_visible():
    model, optimizer = start()
    _, state = run(model, optimizer, [0], lambda shape: torch.full(shape, torch.nan))
    assert state["exp_avg_sq"].isnan().all() and all(x.isnan().all() for x in model)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.SGD, {"state_bits": 8}, "Adam or AdamW, got SGD"),
        (optim.Adam, {"state_bits": 4}, "8 or 32"),
        (optim.Adam, {"state_bits": 8, "fused": False}, "fused update"),
        (optim.Adam, {"state_bits": 8, "dtype": "fp16"}, "fused update"),
    ],
)
def test_what_it_cannot_serve_is_refused(kind, options, message):
    model, optimizer = start(kind, None)
    with pytest.raises(ValueError, match=message):
        mixprec.master_weights(model, optimizer, **options)
    assert model[0].dtype == torch.float32
