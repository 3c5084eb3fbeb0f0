"""Compiled models with experts, or with 4-bit weights, agree with their eager selves."""

import copy

import pytest
import torch

import mixprec
from support.architectures import build, inputs_for
from support.compiled import run_fused
from support.contract import relative_error
from support.training import call_whole, gradients, steps_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("architecture", "precision", "activations"),
    [
        ("LlamaForCausalLM", "int4", "dynamic"),
        ("LlamaForCausalLM", "int4", None),
        ("MixtralForCausalLM", "int4", "dynamic"),
        ("MixtralForCausalLM", "int8", "dynamic"),
    ],
)
@torch.no_grad()
def test_inference(architecture, precision, activations):
    eager = mixprec.quantize(build(architecture, **SIZES), precision, activations)
    model = mixprec.compile(copy.deepcopy(eager))
    for length in 3, 30:
        inputs = inputs_for(eager, 2, length) | {"use_cache": False}
        result, fused, stock = run_fused(model, **inputs)
        assert relative_error(result.logits, eager(**inputs).logits) < 0.02
        assert "linear" in fused and not any(x.startswith("mp._frozen") for x in stock)


@pytest.mark.parametrize(
    "change",
    [mixprec.convert, lambda x: mixprec.quantize(x, "int4"), lambda x: x],
    ids=["converted", "frozen", "in a region"],
)
def test_training_a_mixture(change):
    stock = build("MixtralForCausalLM", **SIZES, num_experts_per_tok=4).train()
    eager = change(copy.deepcopy(stock))
    model, ids = mixprec.compile(copy.deepcopy(eager)), inputs_for(stock, 2, 20)["input_ids"]
    with mixprec.autocast("bf16"):
        losses = [call_whole(x, ids, labels=ids, use_cache=False).loss for x in (model, eager)]
    assert sum(count for name, count in steps_of(losses[0]).items() if "mp__grouped" in name) == 2
    assert relative_error(gradients(model, losses[0]), gradients(eager, losses[1])) < 0.05
