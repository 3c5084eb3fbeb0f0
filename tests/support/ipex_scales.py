"""A model that IPEX calibrated, and its scales in each of IPEX's layouts."""

import collections
import json
from pathlib import Path

import torch
from torch import nn

DATA = Path(__file__).parents[1] / "data"
KEYED = DATA / "ipex-2.8-int8-qconf-default.json"
RECORD = torch.load(DATA / "ipex-2.8-int8-model.pt")
X = RECORD["test_input"]


def recorded_model():
    layers = {"conv": nn.Conv2d(1, 4, 3), "relu": nn.ReLU(), "pool": nn.MaxPool2d(2)}
    layers |= {"flatten": nn.Flatten(), "fc": nn.Linear(36, 5)}
    model = nn.Sequential(collections.OrderedDict(layers))
    model.load_state_dict(RECORD["state_dict"])
    return model.eval()


def with_multipliers():
    calls = [("Convolution_Relu", 64.0, False), ("MaxPooling", 3.0, False), ("Linear", 90.0, True)]
    return [
        {"id": id, "name": name, "algorithm": "min_max", "weight_granularity": "per_channel"}
        | {"inputs_scale": [scale], "outputs_scale": [1.0], "inputs_zero_point": [128]}
        | {"inputs_uint8_used": [unsigned], "outputs_uint8_used": [False], "quantized": True}
        for id, (name, scale, unsigned) in enumerate(calls)
    ]


def with_bare_multipliers():
    return [
        {key.replace("puts_", "put_"): x[0] if type(x) is list else x for key, x in call.items()}
        for call in with_multipliers()
    ]


def with_steps():
    calls = [("conv2d", 0.02, 100, "uint8", 4), ("relu", 1, 0, "uint8", 0)]
    return [
        {"id": id, "name": name, "algorithm": "min_max", "input_scales": [step]}
        | {"input_zero_points": [zero], "input_quantized_dtypes": [dtype]}
        | {"inputs_quantized": [True], "weight_scales": [[0.01] * channels]}
        for id, (name, step, zero, dtype, channels) in enumerate(
            [*calls, ("linear", 0.03, 0, "int8", 5)]
        )
    ]


def keyed():
    return json.loads(KEYED.read_text())


def keyed_by_parent():
    """As for a model that torch.fx cannot trace: the file's order is not that of the calls."""
    calls = keyed()[" "]["q_op_infos"]
    return {" ": {"q_op_infos": {"0": calls["4"]}}, "part": {"q_op_infos": {"0": calls["0"]}}}


LAYOUTS = [with_multipliers, with_bare_multipliers, with_steps, keyed_by_parent, keyed]
