import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import mixprec
from layers.common import HISTORY, Tagged, batch, dense, mlp, train
from support.same import assert_same, cloned_state

RECIPE = mixprec.DelayedScaling(amax_history_len=4)


def trained(recipe=RECIPE):
    model = mixprec.convert(mlp(), "fp8", recipe)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), range(4))
    return model


def test_stateless_checkpoints_load_in_every_direction():
    model = trained(None)
    assert list(model.state_dict()) == list(mlp().state_dict())
    for target in (mlp(1), mixprec.convert(mlp(1), "fp8")):
        for source in (model, mlp(2)):
            target.load_state_dict(source.state_dict())
            assert_same(cloned_state(target), cloned_state(source))


@pytest.mark.parametrize("recipe", [RECIPE, None])
def test_history_loads_into_a_fresh_layer_as_a_copy(recipe, tmp_path):
    save_file(trained().state_dict(), tmp_path / "model.safetensors")
    saved = load_file(tmp_path / "model.safetensors")
    fresh = mixprec.convert(mlp(1), "fp8", recipe)
    fresh.load_state_dict(saved)
    assert_same(cloned_state(fresh), cloned_state(trained()))
    with mixprec.autocast("fp8", recipe=RECIPE):
        fresh(batch())
    assert_same(saved, cloned_state(trained()))


def test_plain_checkpoint_resets_only_the_layers_that_it_holds():
    model = trained()
    model.load_state_dict({"2.weight": mlp()[2].weight}, strict=False)
    assert [bool(model[i].state_dict()[HISTORY].any()) for i in (0, 2)] == [True, False]
    model.load_state_dict(mlp().state_dict())
    assert_same(cloned_state(model), cloned_state(mixprec.convert(mlp(), "fp8", RECIPE)))


def test_revert_drops_the_history():
    assert list(mixprec.revert(trained()).state_dict()) == list(mlp().state_dict())


@pytest.mark.parametrize(("length", "expected"), [(1, [0, 2]), (2, [0, 2, 4]), (3, [0, 2, 4, 0])])
def test_format_1_checkpoint_loads_at_any_length(length, expected):
    recipe = mixprec.DelayedScaling(amax_history_len=length)
    layer = mixprec.nn.Linear(2, 1, precision="fp8", recipe=recipe)
    layer.load_state_dict(load_file(Path(__file__).parents[1] / "data/delayed_v1.safetensors"))
    assert layer.state_dict()[HISTORY][0].tolist() == expected
    # The input saturates at the remembered amax; the weight is [1, 0.5] and the bias 0.25.
    assert layer(torch.tensor([100.0, 0.0])).item() == pytest.approx(max(expected) + 0.25, rel=1e-3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("amax_history_v2", torch.zeros(3, 5), "reads only"),
        (HISTORY, torch.zeros(2, 5), "shape"),
        (HISTORY, torch.zeros(3, 1), "shape"),
        (HISTORY, torch.zeros(3), "shape"),
        (HISTORY, torch.zeros(3, 5, dtype=torch.int32), "floating"),
        (HISTORY, torch.zeros(3, 5, device="meta"), "data"),
        (HISTORY, [1.0], "tensor"),
        *((HISTORY, torch.full((3, 5), bad), "finite") for bad in (-1.0, math.inf, math.nan)),
    ],
)
def test_bad_history_is_refused(key, value, message):
    layer = trained()[0]
    before = cloned_state(layer)
    with pytest.raises(RuntimeError, match=f"{key}.*{message}"):
        layer.load_state_dict(
            {"weight": layer.weight, "bias": layer.bias, key: value}, strict=False
        )
    assert_same(cloned_state(layer), before)


@pytest.mark.parametrize("build", [dense, lambda: Tagged(12, 7), lambda: nn.LazyLinear(7)])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(build, duplicate):
    layer = mixprec.convert(build(), "fp8", RECIPE)
    expected = layer(batch())
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert_same(twin(batch()), expected)
    train(twin, torch.optim.SGD(twin.parameters(), lr=1.0), range(2))
    assert_same(layer(batch()), expected)
