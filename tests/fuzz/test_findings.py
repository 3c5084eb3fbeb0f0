"""Each kind of fault that the fuzzers have found."""

import json

import pytest
import torch

import mixprec
from mixprec.compat import ipex
from pretrained.checkpoints import edit_json
from support.ipex_scales import with_multipliers
from support.quantized import mlp, snapshot, tiny_gpt2


@pytest.mark.parametrize("kind", ["linear", "matmul", "conv2d"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_none_is_no_operand(precision, kind):
    operator, x = getattr(torch.ops.mp, f"{precision}_{kind}"), torch.ones(1, 1, 1, 1)
    with pytest.raises(TypeError, match="input must be a tensor"):
        operator(None, x)
    with pytest.raises(TypeError, match=r"(weight|other) must be a tensor"):
        operator(x, None)


@pytest.mark.parametrize("shape", [[float("nan")], [[4]], [-1], [True]])
def test_a_calibrated_shape_holds_sizes(shape, tmp_path):
    path, layers = tmp_path / "scales.json", {"fc": {"scale": 1, "weight_shape": shape}}
    path.write_text(json.dumps({"format": "mixprec-calibration", "version": 1, "layers": layers}))
    with pytest.raises(ValueError, match=r"scales\.json.*list of sizes"):
        mixprec.Calibration.load(path)
    path.write_text(json.dumps([call | {"weight_shape": shape} for call in with_multipliers()]))
    with pytest.raises(ValueError, match=r"scales\.json.*list of sizes"):
        ipex.AmpConf(torch.int8, path)


def delayed():
    return mixprec.convert(mlp(), "fp8", mixprec.DelayedScaling())


def quantized():
    return mixprec.quantize(mlp())


@pytest.mark.parametrize(
    ("make", "key", "damage"),
    [
        (delayed, "2.amax_history_v1", lambda history: history - 1),
        (quantized, "2.bias", torch.Tensor.tolist),
        (quantized, "2.bias", torch.Tensor.to_sparse),
        (quantized, "2.bias", torch.Tensor.long),
    ],
)
def test_a_bad_entry_of_a_later_layer_leaves_the_earlier_ones_alone(make, key, damage):
    model, state = make(), make().state_dict()
    state[key], before = damage(state[key]), snapshot(model)
    with pytest.raises(RuntimeError, match=f"{key}.*Nothing was loaded"):
        model.load_state_dict(state)
    assert snapshot(model) == before


def test_a_float64_bias_is_copied_but_not_assigned():
    model, state = quantized(), quantized().state_dict()
    state["2.bias"] = state["2.bias"].double()
    model.load_state_dict(state)
    assert torch.equal(model[2].bias, state["2.bias"].float())
    with pytest.raises(RuntimeError, match=r"2\.bias.*float64"):
        model.load_state_dict(state, assign=True)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"n_layer": 2**30}),
        ("config.json", {"num_labels": 2**31}),
        ("config.json", {"n_head": 0}),
        ("config.json", {"activation_function": "x"}),
        ("generation_config.json", {"max_new_tokens": []}),
    ],
)
def test_a_bad_setting_names_its_file(name, changes, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path)
    edit_json(tmp_path / name, lambda content: content.update(changes))
    with pytest.raises(ValueError, match=f"/{name}"):
        mixprec.from_pretrained(tmp_path, "int8")
