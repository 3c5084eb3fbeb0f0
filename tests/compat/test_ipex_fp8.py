"""Programs written for IPEX's fp8 interface."""

import copy
import pickle

import pytest
import torch
from torch import nn

import mixprec
from layers.common import E5M2, HISTORY, batch, mlp, to_fp8, train
from mixprec.compat.ipex.quantization.fp8 import (
    DelayedScaling,
    Format,
    FP8Linear,
    fp8_autocast,
    prepare_fp8,
)
from support.contract import relative_error
from support.same import assert_same, cloned_state


def test_a_cnn_trains_in_fp8_and_reloads(tmp_path):
    def build():
        layers = [nn.Conv2d(1, 6, 3, stride=2), nn.ReLU(), nn.Conv2d(6, 12, 3), nn.AvgPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(12, 10))

    def region():
        return fp8_autocast(True, fp8_recipe=DelayedScaling(fp8_format=Format.E5M2), device="cpu")

    labels = torch.arange(10).repeat(4)
    images = torch.randn(10, 1, 9, 9)[labels] + 0.1 * torch.randn(40, 1, 9, 9)
    original = build()
    model, optimizer = prepare_fp8(original, torch.optim.Adam(original.parameters(), lr=0.02))
    for _ in range(40):
        with region():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    loaded = prepare_fp8(build())
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    with region(), torch.no_grad():
        assert_same(model.eval()(images).argmax(1), labels)
        assert_same(loaded.eval()(images), model(images))
        rows = mixprec.report(model, images)
    assert [(row.precision, row.recipe.fp8_format.name) for row in rows] == [("fp8", "E5M2")] * 3
    assert all(model[index].state_dict()[HISTORY][:, 1:41].all() for index in (0, 2, 6))


def test_fp8_is_off_unless_a_region_enables_it():
    stock = mlp()
    model = prepare_fp8(stock)
    with fp8_autocast(enabled=True):
        assert relative_error(model(batch()), stock(batch())) > 1e-3
        with fp8_autocast():
            assert_same(model(batch()), stock(batch()))
    assert_same(model(batch()), stock(batch()))
    assert "until a region" in mixprec.report(model)["0"].note


def test_prepare_copies_the_model_and_the_optimizer_with_its_state():
    stock, outside = mlp(), nn.Parameter(torch.ones(1))
    stock_optimizer = torch.optim.Adam([*stock.parameters(), outside])
    train(stock, stock_optimizer, range(2))
    before, random_state = cloned_state(stock), torch.get_rng_state()
    model, optimizer = prepare_fp8(stock, stock_optimizer)
    assert_same(torch.get_rng_state(), random_state)
    assert (type(stock[0]), type(model[0])) == (nn.Linear, FP8Linear)
    assert optimizer.param_groups[0]["params"][-1] is outside

    train(model, optimizer, range(2, 4))
    assert_same(cloned_state(stock), before)
    train(stock, stock_optimizer, range(2, 4))
    assert_same(cloned_state(model), cloned_state(stock))


def test_a_layer_built_directly():
    layer, x = FP8Linear(12, 7, False), batch()
    assert_same(layer(x), x @ layer.weight.T)

    def power_of_two(tensor):
        return to_fp8(tensor, E5M2, scale=2 ** (tensor.abs().max() / 57344).log2().ceil().item())

    with fp8_autocast(True, False, DelayedScaling(0, 1, Format.E5M2, 4, "most_recent")):
        output = layer(x)
        assert relative_error(output, power_of_two(x) @ power_of_two(layer.weight).T) < 1e-3
        assert layer(x[0]).shape == (7,)
        for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert_same(clone(x), output)
    assert layer.state_dict()[HISTORY].shape == (3, 5)
    assert FP8Linear(2, 2, params_dtype=torch.bfloat16).weight.dtype == torch.bfloat16
    assert type(mixprec.revert(layer)) is nn.Linear


def test_inference_leaves_calibrated_scales_alone():
    model = prepare_fp8(mlp())
    with torch.no_grad():
        with fp8_autocast(enabled=True, calibrating=True):
            assert_same(model(batch()), mlp()(batch()))
        calibrated = cloned_state(model)
        with fp8_autocast(enabled=True):
            model(batch() * 100)
    assert calibrated["0." + HISTORY][0, 1] == batch().abs().max()
    assert_same(cloned_state(model), calibrated)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8_autocast(device="xpu"), ValueError, "device"),
        (lambda: fp8_autocast(fp8_recipe=Format.E4M3), TypeError, "fp8_recipe"),
        (lambda: fp8_autocast(fp8_recipe=DelayedScaling(fp8_format=8)), ValueError, "fp8_format"),
        (lambda: fp8_autocast(fp8_recipe=DelayedScaling(amax_compute_algo="")), ValueError, "algo"),
        (lambda: prepare_fp8(mlp().state_dict()), TypeError, "model"),
        (lambda: prepare_fp8(mlp(), "cpu"), TypeError, "optimizer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
