"""Published experts stay quantized, whether they are stored one by one or as a stack."""

import pytest
import torch
from safetensors.torch import save_file

import mixprec
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, tiny
from pretrained.published import (
    DYNAMIC_FP8,
    STATIC_FP8,
    block_maxima,
    edit_section,
    spread,
    write_fp8,
    write_gptq,
)
from support.contract import relative_error

SIZES = {
    "hidden_size": 136,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "num_experts_per_tok": 2,
}


def qwen(inner=160):
    return tiny("Qwen3MoeForCausalLM", **SIZES, num_experts=3, moe_intermediate_size=inner)


def mixtral():
    return tiny("MixtralForCausalLM", **SIZES, num_local_experts=3, intermediate_size=72)


def channels():
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


WRITERS = {
    "whole-blocks": lambda f, m: write_fp8(f, "block", "weight_scale_inv", DYNAMIC_FP8, model=m),
    "static": lambda f, m: write_fp8(
        f, "tensor", "weight_scale", STATIC_FP8, "input_scale", model=m
    ),
    "channels": lambda f, m: write_fp8(f, "channel", "weight_scale", channels(), model=m),
    "gptq": write_gptq,
    "desc_act": lambda f, m: write_gptq(f, m, desc_act=True),
}


def assert_loads(folder, reference):
    model = mixprec.from_pretrained(folder, activations=None)
    for name, weight in reference.named_parameters():
        own = model.get_parameter(name)
        assert own.element_size() == 1 or not name.endswith("_proj")
        torch.testing.assert_close(own + 0, weight, rtol=2e-7, atol=0)
    expected = reference(TOKENS).logits.detach()
    assert relative_error(model(TOKENS).logits, expected) < 1e-4
    assert relative_error(mixprec.from_pretrained(folder)(TOKENS).logits, expected) < 0.15
    assert relative_error(mixprec.from_pretrained(folder, "bf16")(TOKENS).logits, expected) < 0.05
    model.save_pretrained(folder / "again")
    assert_same_model(mixprec.from_pretrained(folder / "again"), model)


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("build", [qwen, lambda: qwen(128), mixtral])
def test_experts_that_are_stored_one_by_one(layout, build, tmp_path):
    (model := build()).save_pretrained(tmp_path / "real")
    real = WRITERS[layout](tmp_path, model)
    edit_tensors(
        tmp_path / "real", lambda t: t.update({k: x.float().contiguous() for k, x in real.items()})
    )
    assert_loads(tmp_path, type(model).from_pretrained(tmp_path / "real"))


@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_experts_that_are_stored_as_a_stack(transposed, tmp_path):
    model = (
        tiny("GptOssForCausalLM", **SIZES, num_local_experts=3, intermediate_size=136)
        if transposed
        else qwen()
    )
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    tensors = dict(model.state_dict())
    for key, stack in [item for item in tensors.items() if item[0].endswith("_proj")]:
        scales = torch.stack([block_maxima(x, 128, 128) / 448 for x in stack])
        each = torch.stack([spread(x, stack.shape[1:], (128, 128)) for x in scales])
        tensors[key], tensors[key + "_scale_inv"] = (stack / each).to(torch.float8_e4m3fn), scales
        stack.copy_(tensors[key].double() * each)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_section(tmp_path, **DYNAMIC_FP8)
    assert_loads(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weight_scale_inv", lambda x: None, "weight_scale is missing"),
        ("weight_scale_inv", lambda x: x[:1].clone(), "has shape"),
        ("weight", lambda x: x[1:].clone(), "cannot be made into"),
    ],
)
def test_a_damaged_expert_is_named(name, damage, message, tmp_path):
    def change(tensors):
        if (value := damage(tensors.pop(key))) is not None:
            tensors[key] = value

    key = f"model.layers.0.mlp.experts.1.up_proj.{name}"
    WRITERS["whole-blocks"](tmp_path, qwen())
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*experts\.\d.*{message}"):
        mixprec.from_pretrained(tmp_path)
