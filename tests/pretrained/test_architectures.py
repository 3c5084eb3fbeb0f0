"""Many architectures through convert, quantize, save and reload."""

import copy

import pytest
import torch

import mixprec
from pretrained.checkpoints import assert_same_model
from support.architectures import ARCHITECTURES, build, inputs_for
from support.contract import relative_error


@pytest.mark.filterwarnings("ignore:mixprec left")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_round_trip(architecture, tmp_path):
    stock = build(architecture)
    inputs = inputs_for(stock)
    expected = stock(**inputs)[0].double()
    stock.save_pretrained(tmp_path / "float")

    model = mixprec.convert(copy.deepcopy(stock), "bf16")
    assert 0 < relative_error(model(**inputs)[0], expected) < 0.03
    mixprec.quantize(mixprec.revert(model), "int8")
    output = model(**inputs)[0]
    assert 0 < relative_error(output, expected) < 0.1

    model.save_pretrained(tmp_path / "int8")
    config = mixprec.QuantizationConfig("int8")
    for loaded in (
        type(stock).from_pretrained(tmp_path / "int8"),
        mixprec.from_pretrained(tmp_path / "int8"),
        type(stock).from_pretrained(tmp_path / "float", quantization_config=config),
    ):
        assert_same_model(loaded, model)
        assert torch.equal(loaded(**inputs)[0], output)

    mixprec.revert(loaded).save_pretrained(tmp_path / "reverted")
    reverted = type(stock).from_pretrained(tmp_path / "reverted")
    # Marian computes its sinusoids anew, unrounded.
    limit = 0.01 if architecture == "MarianMTModel" else 0
    assert relative_error(reverted(**inputs)[0], loaded(**inputs)[0].double()) <= limit
