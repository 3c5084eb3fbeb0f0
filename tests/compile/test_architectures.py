"""Compiled models of many architectures agree with eager ones, as shapes and masks change."""

import copy
import inspect

import pytest
import torch

import mixprec
from support.architectures import ARCHITECTURES, build, inputs_for
from support.compiled import run_fused
from support.contract import relative_error

PRECISIONS = {
    "fp32": (lambda model: model, 1e-5),
    "bf16": (mixprec.convert, 5e-3),
    "int8": (mixprec.quantize, 0.03),  # A value that moves at all may get another code.
}
# Capturing its windows takes half a minute for each stage.
SMALLER = {"SwinModel": {"depths": [1], "num_heads": [2]}}


def padded_inputs(model, batch, length):
    inputs = inputs_for(model, batch, length)
    if "input_ids" in inputs and "attention_mask" in inspect.signature(model.forward).parameters:
        inputs["attention_mask"] = (
            torch.arange(length) < length - torch.arange(batch)[:, None]
        ).long()
    return inputs


@pytest.mark.filterwarnings("ignore:mixprec left")
@pytest.mark.parametrize(("number", "architecture"), list(enumerate(ARCHITECTURES)))
def test_agreement(number, architecture):
    change, limit = list(PRECISIONS.values())[number % 3]
    eager = change(build(architecture, **SMALLER.get(architecture, {})))
    model = mixprec.compile(copy.deepcopy(eager))
    for batch, length in (2, 7), (3, 12):
        inputs = padded_inputs(eager, batch, length)
        output, fused, _ = run_fused(model, **inputs)
        with torch.no_grad():
            expected = eager(**inputs)[0]
        assert output[0].dtype == expected.dtype and output[0].stride() == expected.stride()
        assert relative_error(output[0], expected.double()) < limit
        assert any(step.startswith(("linear", "convolution")) for step in fused)
