"""Compiled models of many architectures give eager's gradients."""

import copy

import pytest
import torch

import mixprec
from compile.test_architectures import SMALLER, padded_inputs
from support.architectures import ARCHITECTURES, build
from support.contract import relative_error
from support.training import call_whole, gradients, steps_of

# An 8-bit value that moves at all may get another code.
PRECISIONS = [(None, 1e-4), ("bf16", 0.03), (None, 1e-4), ("int8", 0.1), (None, 1e-4), ("fp8", 0.3)]
OTHER_NORMS = ("Cohere", "MobileNet", "ResNet")


@pytest.mark.filterwarnings("ignore:mixprec left")
@pytest.mark.parametrize(("number", "architecture"), list(enumerate(ARCHITECTURES)))
def test_gradients(number, architecture):
    precision, limit = PRECISIONS[number % len(PRECISIONS)]
    eager = build(architecture, **SMALLER.get(architecture, {}))
    eager = mixprec.convert(eager, precision) if precision else eager
    model = mixprec.compile(copy.deepcopy(eager))
    for batch, length in (2, 7), (3, 12):
        inputs = padded_inputs(eager, batch, length)
        output, expected = call_whole(model, **inputs)[0], eager(**inputs)[0]
        assert output.dtype == expected.dtype and output.stride() == expected.stride()
        assert steps_of(output)["Normalize"] or architecture.startswith(OTHER_NORMS)
        weights = torch.randn_like(output)
        found = gradients(model, (output * weights).sum())
        assert relative_error(found, gradients(eager, (expected * weights).sum())) < limit
