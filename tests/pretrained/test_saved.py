"""Folders that save_pretrained wrote for a quantized model."""

import pytest
import torch

import mixprec
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, llama
from support.process import python_output

KEY = "model.layers.1.mlp.up_proj.weight"

RELOAD = """
import sys, torch, mixprec
assert "transformers" not in sys.modules
for folder in sys.argv[1:]:
    tokens, logits = torch.load(folder + "/expected.pt")
    print(torch.equal(mixprec.from_pretrained(folder)(tokens).logits, logits))
"""


def quantized(precision="int8", dtype=torch.float32):
    model = llama(tie_word_embeddings=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
    return mixprec.quantize(model, precision, exclude="*.0.mlp")


def test_outputs_are_identical_in_a_new_process(tmp_path):
    models = {"a": quantized(), "b": quantized("fp8", torch.bfloat16)}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        torch.save((TOKENS, model(TOKENS).logits), tmp_path / name / "expected.pt")
    output = python_output("-c", RELOAD, *(str(tmp_path / name) for name in models))
    assert output.split() == ["True", "True"]


def test_excluding_everything_is_revert(tmp_path):
    model = quantized()
    model.save_pretrained(tmp_path)
    assert_same_model(mixprec.from_pretrained(tmp_path, exclude="*"), mixprec.revert(model))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(KEY + "_scale"), "'_scale' is missing"),
        (lambda t: t.pop(KEY + "_format_v2"), "'_format_v2' is missing"),
        (lambda t: t.update({KEY + "_input_scale": torch.tensor(1.0)}), "unused"),
        (lambda t: t.update({KEY + "_scale": torch.ones(3)}), "must have shape"),
        (lambda t: t.update({KEY: t[KEY].float().squeeze(-1)}), "unused"),
        (lambda t: t.update({KEY + "_format_v9": t.pop(KEY + "_format_v2")}), "does not know"),
    ],
)
def test_damaged_entries(damage, message, tmp_path):
    quantized().save_pretrained(tmp_path)
    edit_tensors(tmp_path, damage)
    with pytest.raises(ValueError, match=rf"model\.safetensors: '{KEY}.*{message}"):
        mixprec.from_pretrained(tmp_path)
