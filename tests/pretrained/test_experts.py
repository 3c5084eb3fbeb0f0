"""Published experts stay quantized, whether they are stored one by one or as a stack."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import mixprec
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, randomised, tiny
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


def gpt_oss():
    return tiny("GptOssForCausalLM", **SIZES, num_local_experts=3, intermediate_size=136)


def qwen_vl():
    """transformers transposes its stacks if they come as [experts, in, out]."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 11, 11]}
    text = SIZES | {"num_experts": 3, "moe_intermediate_size": 160, "num_attention_heads": 2}
    text |= {"vocab_size": 50, "intermediate_size": 32, "head_dim": 68, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": 136, "deepstack_visual_indexes": []},
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config).eval()


@pytest.mark.parametrize("build", [qwen, gpt_oss, qwen_vl])
@torch.no_grad()
def test_experts_that_are_stored_as_a_stack(build, tmp_path):
    model = build()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    tensors = dict(model.state_dict())
    for key, stack in [item for item in tensors.items() if item[0].endswith("_proj")]:
        stack = stack.mT if build is qwen_vl else stack
        scales = torch.stack([block_maxima(x, 128, 128) / 448 for x in stack])
        each = torch.stack([spread(x, stack.shape[1:], (128, 128)) for x in scales])
        tensors[key], tensors[key + "_scale_inv"] = (
            (stack / each).to(torch.float8_e4m3fn).contiguous(),
            scales,
        )
        stack.copy_(tensors[key].double() * each)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_section(tmp_path, **DYNAMIC_FP8)
    assert_loads(tmp_path, model)


def step():
    """It stores the gates and the other halves as two stacks."""
    text = SIZES | {
        "vocab_size": 50,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    text |= {"n_routed_experts": 3, "moe_intermediate_size": 160, "share_expert_dim": 32}
    text |= {"mlp_layer_types": ["sparse"], "sliding_window": 16}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 56}
    config = transformers.Step3p7Config(
        text_config=text, vision_config=vision | {"num_attention_heads": 2}
    )
    return randomised(transformers.Step3p7ForConditionalGeneration(config))


@pytest.mark.parametrize(("build", "halves"), [(step, False), (qwen, True)])
def test_stacks_that_are_joined_or_scaled_by_halves(build, halves, tmp_path):
    def compress(tensors):
        for key, stack in [item for item in tensors.items() if item[1].dim() == 3]:
            block = (stack.shape[1] // 2, stack.shape[2]) if halves else (128, 128)
            scales = torch.stack([block_maxima(x, *block) for x in stack])
            scales *= torch.randint_like(scales, 1, 9) / 448
            each = torch.stack([spread(x, stack.shape[1:], block) for x in scales])
            tensors[key], tensors[key + "_scale_inv"] = (
                (stack / each).to(torch.float8_e4m3fn),
                scales,
            )

    (model := build()).save_pretrained(tmp_path, save_original_format=not halves)
    edit_tensors(tmp_path, compress)
    edit_section(tmp_path, **DYNAMIC_FP8, weight_block_size=None if halves else [128, 128])
    loaded = mixprec.from_pretrained(tmp_path)
    errors = [
        relative_error(loaded.get_parameter(k) + 0, x)
        for k, x in model.named_parameters()
        if x.dim() == 3
    ]
    assert len(errors) == 2 and 0.01 < min(errors) <= max(errors) < 0.04


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weight_scale_inv", lambda x: None, "weight_scale is missing"),
        ("weight_scale_inv", lambda x: x[:1].clone(), "has shape"),
        ("weight", lambda x: x[1:].clone(), "unlike the other experts"),
        ("weight", lambda x: None, "is missing"),
    ],
)
def test_a_damaged_expert_is_named(name, damage, message, tmp_path):
    def change(tensors):
        if (value := damage(tensors.pop(key))) is not None:
            tensors[key] = value

    key = f"model.layers.0.mlp.experts.1.up_proj.{name}"
    WRITERS["whole-blocks"](tmp_path, qwen())
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*experts\.1\.up_proj.*{message}"):
        mixprec.from_pretrained(tmp_path)
