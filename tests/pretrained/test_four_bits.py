"""Published 4-bit checkpoints, and loading float ones into int4."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mixprec
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, llama, tiny
from pretrained.published import LAYER, edit_section, write_compressed, write_gptq
from support.contract import relative_error

AUTO_ROUND = Path(__file__).parents[1] / "data/auto_round"


def assert_holds(folder, real):
    """The weights are the file's, at 4 bits, and stay so through a save."""
    model = mixprec.from_pretrained(folder, "int4")
    precisions = [row.precision for row in mixprec.report(model) if row.name.endswith("up_proj")]
    assert set(precisions) == {"int4"}
    for key, weight in real.items():
        torch.testing.assert_close(model.get_parameter(key) + 0, weight.float(), rtol=2e-7, atol=0)
    expected = mixprec.from_pretrained(folder, "bf16", dtype=torch.float32)
    expected = mixprec.revert(expected).double()(TOKENS).logits.detach()
    unrounded = mixprec.from_pretrained(folder, activations=None)
    assert relative_error(unrounded(TOKENS).logits, expected) < 1e-4
    rounded = mixprec.from_pretrained(folder, activations="dynamic")
    assert 1e-3 < relative_error(rounded(TOKENS).logits, expected) < 0.05
    model.save_pretrained(folder / "again")
    assert_same_model(mixprec.from_pretrained(folder / "again"), model)


@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        ("W4A16", None),
        ("W4A8", None),
        ("W4A16_ASYM", None),
        ("W4A16", {"num_bits": 4, "strategy": "channel"}),
    ],
)
def test_compressed_tensors(preset, weights, tmp_path):
    assert_holds(tmp_path, write_compressed(tmp_path, preset, weights))


@pytest.mark.parametrize("name", ["auto_gptq", "auto_awq", "auto_round"])
def test_what_auto_round_wrote_is_within_half_a_step(name, tmp_path):
    shutil.copytree(AUTO_ROUND / name, tmp_path, dirs_exist_ok=True)
    assert_holds(tmp_path, {})
    model, source = (
        mixprec.from_pretrained(tmp_path),
        load_file(AUTO_ROUND / "source/model.safetensors"),
    )
    for key, scales in load_file(tmp_path / "model.safetensors").items():
        if (weight := key.replace(".scales", ".weight")) != key:
            steps = (model.get_parameter(weight) - source[weight]) / scales.t().repeat_interleave(
                32, 1
            )
            # Its symmetric rule has no code for the far end of the range.
            assert steps.abs().gt(0.51).float().mean() <= (0.02 if name == "auto_round" else 0)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("desc_act", [False, True])
def test_gptq(version, desc_act, tmp_path):
    assert_holds(tmp_path, write_gptq(tmp_path, llama(), version, desc_act))


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "Phi3ForCausalLM"])
def test_gptq_in_layers_that_are_transposed_or_fused(architecture, tmp_path):
    def transpose(tensors):  # GPTQ holds [out, in] whichever way the layer does.
        tensors.update(
            {k: x.t().contiguous() for k, x in tensors.items() if k.endswith("c_proj.weight")}
        )

    model = tiny(architecture, hidden_size=64, intermediate_size=96, pad_token_id=0)
    real = write_gptq(tmp_path, model, desc_act=True, before=transpose)
    loaded = mixprec.from_pretrained(tmp_path)
    for key, weight in real.items():
        expected = weight.t() if "c_proj" in key else weight
        assert (loaded.get_parameter(key) + 0).equal(expected.float())
    assert real


def test_awq_divides_an_activation_by_its_scales(tmp_path):
    shutil.copytree(AUTO_ROUND / "auto_awq", tmp_path, dirs_exist_ok=True)
    key, scales = "model.layers.0.mlp.down_proj.weight", torch.rand(96) + 0.5
    expected = mixprec.from_pretrained(tmp_path).get_parameter(key) / scales
    edit_tensors(
        tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": scales})
    )
    assert_holds(tmp_path, {key: expected})
    edit_tensors(
        tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": scales[1:]})
    )
    with pytest.raises(ValueError, match=r"act\.scales' is unused"):
        mixprec.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "gptq_v2"}, "'gptq_v2' beside 'gptq'"),
        ({"rotation_config": "default"}, "rotation_config"),
        ({"act_bits": 4}, "act_bits 4"),
        ({"dynamic": {"+:.*up_proj": {"bits": 8}}}, "dynamic with"),
    ],
)
def test_settings_that_would_change_the_numbers_are_refused(change, message, tmp_path):
    write_gptq(tmp_path, llama())
    edit_section(tmp_path, **change)
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        mixprec.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("scales", lambda x: None, "qweight' is 4-bit, but its scales is missing"),
        ("scales", lambda x: x[1:], r"scales' has shape \[4, 264\], not the \[5, 264\]"),
        ("scales", lambda x: x / 0, "scales' holds a scale that is not finite"),
        ("qzeros", lambda x: x.float(), "qzeros' is torch.float32"),
        ("qweight", lambda x: x[1:], "qweight' has shape"),
        ("qweight", lambda x: x.long(), "qweight' is torch.int64"),
        ("g_idx", lambda x: x // 2, "g_idx' does not put 32 inputs into each group"),
        ("g_idx", lambda x: None, "qweight' is 4-bit, but its g_idx is missing"),
        ("bias", lambda x: x + 1, "bias' is unused"),
    ],
)
def test_damage_names_the_file_and_the_tensor(name, damage, message, tmp_path):
    def change(tensors):
        if (value := damage(tensors.pop(f"{LAYER}.{name}"))) is not None:
            tensors[f"{LAYER}.{name}"] = value.contiguous()

    write_gptq(tmp_path, llama(), desc_act=True)
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=rf"model\.safetensors: '{LAYER}\.{message}"):
        mixprec.from_pretrained(tmp_path)


def test_what_is_out_of_scope_is_refused_by_name(tmp_path):
    write_gptq(tmp_path, llama())
    with pytest.raises(ValueError, match=r"not rounded again to torch\.int8"):
        mixprec.from_pretrained(tmp_path, "int8")
    edit_section(tmp_path, group_size=16)
    with pytest.raises(ValueError, match="group_size 16"):
        mixprec.from_pretrained(tmp_path)
    for arguments in (
        {"name_or_folder": "model.gguf"},
        {"name_or_folder": tmp_path, "gguf_file": "a"},
    ):
        with pytest.raises(ValueError, match="GGUF"):
            mixprec.from_pretrained(**arguments)


@pytest.mark.parametrize(
    "build",
    [
        llama,
        lambda: tiny("GPT2LMHeadModel", hidden_size=64),
        lambda: tiny(
            "MixtralForCausalLM", hidden_size=64, intermediate_size=64, num_key_value_heads=2
        ),
        lambda: tiny("T5ForConditionalGeneration", hidden_size=64, d_ff=64, d_kv=32),
        lambda: tiny(
            "RobertaForSequenceClassification",
            hidden_size=64,
            intermediate_size=64,
            max_position_embeddings=130,
        ),
    ],
)
@pytest.mark.filterwarnings("error:the model")
def test_loading_gives_what_quantize_gives(build, tmp_path):
    (model := build()).save_pretrained(tmp_path)
    loaded = mixprec.from_pretrained(tmp_path, "int4", group_size=64)
    config = mixprec.QuantizationConfig("int4", group_size=64)
    assert_same_model(type(model).from_pretrained(tmp_path, quantization_config=config), loaded)
    assert_same_model(
        mixprec.quantize(type(model).from_pretrained(tmp_path), "int4", group_size=64), loaded
    )
    assert "int4" in {row.precision for row in mixprec.report(loaded)}
    loaded.save_pretrained(tmp_path / "again")
    assert_same_model(mixprec.from_pretrained(tmp_path / "again", "int4"), loaded)
    assert_same_model(type(model).from_pretrained(tmp_path / "again"), loaded)
