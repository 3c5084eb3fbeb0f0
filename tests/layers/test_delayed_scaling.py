import copy
import math
import pickle

import ml_dtypes
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.parametrizations import weight_norm

import mixprec
from layers.common import (
    E4M3,
    E5M2,
    HISTORY,
    batch,
    dense,
    mlp,
    oracle,
    precision_used,
    to_fp8,
    train,
)
from support.contract import relative_error
from support.same import assert_same, cloned_state

RECIPE = mixprec.DelayedScaling(amax_history_len=3)


def delayed():
    return mixprec.convert(dense(), "fp8", RECIPE)


def history(layer):
    return layer.state_dict()[HISTORY]


class ScaleModel:
    """The documented scale rule for one tensor, in plain Python."""

    def __init__(self, recipe, dtype):
        self.recipe, self.dtype, self.steps = recipe, dtype, []

    def round(self, tensor):
        own = float(tensor.detach().abs().max())
        known = self.steps or [own]
        amax = max(known) if self.recipe.amax_compute_algo == "max" else known[0]
        scale = amax * 2**self.recipe.margin / float(ml_dtypes.finfo(self.dtype).max)
        if self.recipe.power_of_two_scales:
            scale = 2.0 ** math.ceil(math.log2(scale))
        self.steps = [own, *self.steps][: self.recipe.amax_history_len]
        return to_fp8(tensor, self.dtype, scale)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        mixprec.DelayedScaling,
        fp8_format=st.sampled_from(mixprec.Format),
        power_of_two_scales=st.booleans(),
        margin=st.integers(0, 3),
        amax_history_len=st.integers(1, 4),
        amax_compute_algo=st.sampled_from(["max", "most_recent"]),
    ),
    st.lists(st.sampled_from([0.1, 1.0, 7.0]), min_size=2, max_size=6),
)
def test_training_follows_the_scale_rule(recipe, sizes):
    layer = mixprec.convert(dense(), "fp8", recipe)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    forward = E5M2 if recipe.fp8_format is mixprec.Format.E5M2 else E4M3
    backward = E4M3 if recipe.fp8_format is mixprec.Format.E4M3 else E5M2
    models = [ScaleModel(recipe, dtype) for dtype in (forward, forward, backward)]
    for step, size in enumerate(sizes):
        x, gradient = (batch(step) * size).requires_grad_(), batch(step + 50, features=7) / size
        x8, w8, g8 = map(ScaleModel.round, models, (x, layer.weight, gradient))
        optimizer.zero_grad()
        y = layer(x)
        y.backward(gradient)
        assert relative_error(y, x8 @ w8.T + layer.bias) < 1e-3
        assert relative_error(x.grad, g8 @ w8) < 1e-3
        assert relative_error(layer.weight.grad, g8.T @ x8) < 1e-3
        optimizer.step()
        for row, model in zip(history(layer).tolist(), models, strict=True):
            assert row == [0, *model.steps] + [0] * (recipe.amax_history_len - len(model.steps))


def test_calls_gather_a_maximum_until_update_scales():
    layer = delayed()
    for size in (1, 5, 2):
        assert precision_used(layer, batch() * size) == "fp8"
    mixprec.update_scales(layer)
    mixprec.update_scales(layer)
    assert history(layer)[0].tolist() == [0, (batch() * 5).abs().max(), 0, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_without_gradients_leave_the_state_alone(mode):
    layer, stateless = delayed(), mixprec.convert(dense(), "bf16")
    train(layer, torch.optim.SGD(layer.parameters(), lr=0.1), range(3))
    before = cloned_state(layer)
    with mode():
        layer(batch() * 100)
        with mixprec.autocast("fp8", recipe=mixprec.DelayedScaling(amax_history_len=1)):
            layer(batch())
            stateless(batch())
    assert_same(cloned_state(layer), before)
    assert HISTORY not in stateless.state_dict()


@pytest.mark.parametrize(
    "x", [torch.empty(0, 12), torch.zeros(2, 12), torch.full((2, 12), math.inf)]
)
def test_dull_or_bad_batch_does_not_spoil_the_next(x):
    layer = delayed()
    layer(x).sum().backward()
    mixprec.update_scales(layer)
    assert not history(layer)[0].any()
    assert relative_error(layer(batch()), oracle(layer, batch(), "fp8")) < 1e-3


def test_an_optimizer_rolls_only_its_own_and_frozen_layers():
    own, other, frozen = delayed(), delayed(), delayed().requires_grad_(False)
    for layer in (own, other, frozen):
        layer(batch().requires_grad_())
    torch.optim.SGD(own.parameters(), lr=0.1).step()
    assert [bool(history(layer)[0, 1]) for layer in (own, other, frozen)] == [True, False, True]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: copy.deepcopy(weight_norm(m)),
    ],
)
def test_copies_roll_their_own_history(duplicate):
    layer = delayed()
    twin = duplicate(layer)
    train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), [0])
    assert history(twin)[:, 1].all()
    assert not history(layer).any()


def test_region_allocates_on_first_use_and_resizes_keeping_the_newest():
    model, reference = mixprec.convert(mlp(), "bf16"), mixprec.convert(mlp(), "fp8", RECIPE)
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), range(3))
    for step in range(3):
        with mixprec.autocast("fp8", recipe=mixprec.DelayedScaling(amax_history_len=3)):
            train(model, torch.optim.SGD(model.parameters(), lr=0.1), [step])
    assert_same(cloned_state(model), cloned_state(reference))
    with mixprec.autocast("fp8", recipe=mixprec.DelayedScaling(amax_history_len=2)):
        model(batch())
    assert_same(history(model[0])[:, 1:], history(reference[0])[:, 1:3])


def test_calibration_under_inference_mode_gives_a_trainable_state():
    layer = mixprec.convert(dense(), "fp8")
    with torch.inference_mode(), mixprec.autocast("fp8", recipe=RECIPE, calibrating=True):
        for size in (2, 1):
            assert_same(layer(batch() * size), dense()(batch() * size))
    amax = float(batch().abs().max())
    assert history(layer)[0].tolist() == [0, amax, 2 * amax, 0]
    with mixprec.autocast("fp8", recipe=RECIPE):
        train(layer, torch.optim.SGD(layer.parameters(), lr=0.1), [0])
    assert history(layer)[0, 2:].tolist() == [amax, 2 * amax]


def test_dtype_casts_leave_the_history_alone():
    layer = delayed()
    train(layer, torch.optim.SGD(layer.parameters(), lr=0.1), range(2))
    before = history(layer).clone()
    assert_same(history(layer.bfloat16().float()), before)
    assert not list(layer.buffers())
