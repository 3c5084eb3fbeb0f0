"""Against files that the real IPEX 2.8 wrote. tests/data/README.md describes them."""

import io
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from layers.common import HISTORY, to_fp8
from mixprec.compat.ipex.quantization import fp8
from support.contract import relative_error
from support.same import assert_same, cloned_state

DATA = Path(__file__).parents[1] / "data"
CASTS = json.loads((DATA / "ipex-2.8-fp8-casts.json").read_text())["cases"]
TRACE = json.loads((DATA / "ipex-2.8-fp8-trace.json").read_text())
CHECKPOINT = DATA / "ipex-2.8-fp8-state.pt"
RECIPE = fp8.DelayedScaling(amax_history_len=4)


def prepared():
    return fp8.prepare_fp8(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))


def packed(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer


def assert_histories_match(model, step):
    for name, state in step["state"].items():
        newest, *oldest_first = state["amax_history_fwd"]
        expected = torch.tensor([newest, *reversed(oldest_first)]).T[:2]
        # IPEX rounds the first layer's bias to bf16, which moves the second layer's input.
        tolerance = 0 if name == "0" else 5e-3
        actual = model.state_dict()[f"{name}.{HISTORY}"][:2, 1:]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("case", CASTS, ids=lambda case: f"{case['direction']} {case['dtype']}")
def test_a_layer_rounds_to_the_same_bytes_and_scales(case):
    """An identity layer returns its rounded input, and passes back its rounded gradient."""
    options = case["recipe"] | {"fp8_format": fp8.Format[case["recipe"]["fp8_format"]]}
    dtype = getattr(torch, case["dtype"].removeprefix("torch."))
    layer = fp8.FP8Linear(16, 16, bias=False)
    nn.init.eye_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for index, step in enumerate(case["steps"]):
        values = torch.tensor([step["input"]], requires_grad=True)
        with fp8.fp8_autocast(enabled=True, fp8_recipe=fp8.DelayedScaling(**options)):
            actual = layer(values)
        if case["direction"] == "backward":
            (actual,) = torch.autograd.grad(actual, values, values.detach())
        optimizer.step()
        if index > 0:  # IPEX's first step is unscaled.
            stored = torch.tensor([step["fp8_bytes"]], dtype=torch.uint8).view(dtype)
            assert_same(actual, stored.float() * step["scale_inv"])


def test_calibration_records_the_same_histories():
    model = prepared()
    model.load_state_dict({key: torch.tensor(value) for key, value in TRACE["weights"].items()})
    for step in TRACE["steps"]:
        with torch.no_grad(), fp8.fp8_autocast(calibrating=True, fp8_recipe=RECIPE):
            output = model(torch.tensor(step["input"]))
        assert relative_error(output, torch.tensor(step["output"])) < 5e-3
        assert_histories_match(model, step)


def test_a_checkpoint_loads_and_gives_the_scales_of_the_next_step():
    model, step = prepared(), TRACE["step_after_reload"]
    model.load_state_dict(fp8.load_checkpoint(CHECKPOINT))
    assert_histories_match(model, TRACE["steps"][-1])

    # Large enough to saturate, which shows the scale.
    x, layer = torch.tensor(step["input"]) * 50, model[0]
    input_scale, weight_scale, _ = step["state"]["0"]["scale_inv_fwd"]
    product = to_fp8(x, scale=input_scale) @ to_fp8(layer.weight, scale=weight_scale).T
    with torch.no_grad():
        with fp8.fp8_autocast(enabled=True, fp8_recipe=RECIPE):
            assert relative_error(layer(x), product + layer.bias) < 1e-3
        with fp8.fp8_autocast(calibrating=True, fp8_recipe=RECIPE):
            model(torch.tensor(step["input"]))
    assert_histories_match(model, step)


def test_loading_changes_neither_torch_nor_the_checkpoint():
    checkpoint = fp8.load_checkpoint(CHECKPOINT)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(CHECKPOINT)
    first, second = prepared(), prepared()
    first.load_state_dict(checkpoint)
    assert isinstance(checkpoint["0._extra_state"], io.BytesIO)
    with torch.serialization.safe_globals([io.BytesIO]):
        fp8.load_checkpoint(CHECKPOINT)
        second.load_state_dict(torch.load(CHECKPOINT))
    assert_same(cloned_state(first), cloned_state(second))


def test_gradient_history_non_finite_values_and_no_state():
    state = {
        "amax_history_fwd": torch.tensor([[torch.inf, 1, 0], [torch.nan, 2, 0], [5, 3, 0]]),
        "amax_history_bwd": torch.tensor([[7.0, 0], [8, 0], [9, 0]]),
    }
    model = prepared()
    entries = {"0._extra_state": packed(state), "2._extra_state": packed(None)}
    model.load_state_dict(fp8.load_checkpoint(CHECKPOINT) | entries)
    assert model[0].state_dict()[HISTORY].tolist() == [[0, 0, 5, 0], [0, 1, 3, 2], [0, 7, 9, 8]]
    assert HISTORY not in model[2].state_dict()


@pytest.mark.parametrize(
    "entry",
    [
        "text",
        io.BytesIO(b"damaged"),
        packed([]),
        packed({"amax_history_fwd": torch.ones(4, 3)}),
        packed({"amax_history_fwd": torch.ones(4), "amax_history_bwd": torch.ones(4, 2)}),
        packed({"amax_history_fwd": -torch.ones(4, 3), "amax_history_bwd": torch.ones(4, 2)}),
    ],
)
def test_a_bad_entry_is_an_error_that_names_the_layer(entry):
    with pytest.raises(RuntimeError, match=r'cannot load "2\.'):
        prepared().load_state_dict(fp8.load_checkpoint(CHECKPOINT) | {"2._extra_state": entry})


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(pickle.UnpicklingError):
        fp8.load_checkpoint(io.BytesIO(packed(MakesFolder()).getvalue()))
    with pytest.raises(RuntimeError, match="more than tensors"):
        prepared().load_state_dict({"0._extra_state": packed(MakesFolder())}, strict=False)
    assert not (tmp_path / "ran").exists()
