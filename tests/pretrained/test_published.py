"""Published 8-bit layouts, against float64 products of the values in the files."""

import pytest
import torch
from safetensors.torch import load_file

import mixprec
from pretrained.checkpoints import (
    TOKENS,
    assert_same_model,
    edit_json,
    edit_tensors,
    llama,
    same_bits,
    shard,
)
from pretrained.published import (
    LAYER,
    SKIPPED,
    WRITERS,
    edit_section,
    write_blocks,
    write_compressed,
)
from support.contract import relative_error


def static_input(input, tensors, is_integer):
    scale = tensors.get(f"{LAYER}.input_scale", tensors.get(f"{LAYER}.activation_scale"))
    if not is_integer:
        return (input / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale.double()
    zero = tensors.get(f"{LAYER}.input_zero_point", torch.zeros(1)).double()
    return (((input / scale).round() + zero).clamp(-128, 127) - zero) * scale.double()


@pytest.mark.parametrize("layout", WRITERS)
def test_layout(layout, tmp_path):
    real = WRITERS[layout](tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    shard(tmp_path, lambda key: "scales" if "scale" in key else "weights")
    precision = "int8" if "int8" in layout else "fp8"
    model = mixprec.from_pretrained(tmp_path, precision)

    state = model.state_dict()
    for key, weight in real.items():
        assert key not in tensors or same_bits(state[key].view_as(weight), tensors[key])
        is_stored_narrow = "_proj" in key and SKIPPED not in key
        assert (state[key].element_size() == 1) == is_stored_narrow
        torch.testing.assert_close(model.get_parameter(key) + 0, weight.float(), rtol=2e-7, atol=0)

    # Some values are beyond the static range.
    input, weight = torch.randn(9, 136) * 3, real[f"{LAYER}.weight"].double()
    output = model.get_submodule(LAYER)(input)
    error = relative_error(output, input.double() @ weight.t())
    if "static" in layout:
        rounded = static_input(input, tensors, precision == "int8")
        assert relative_error(output, rounded @ weight.t()) < 1e-3 < error
    elif "packed" in layout or layout == "ct-int8-block":  # The input is not rounded.
        assert error < 1e-5
    else:
        assert 1e-3 < error < (0.015 if precision == "int8" else 0.04)

    reference = llama().double()
    reference.load_state_dict(real)
    unrounded = mixprec.from_pretrained(tmp_path, activations=None)
    assert relative_error(unrounded(TOKENS).logits, reference(TOKENS).logits.detach()) < 1e-4

    model.save_pretrained(tmp_path / "again")
    assert_same_model(mixprec.from_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize(
    ("preset", "frozen"),
    [("MXFP8", False), ("FP8_BLOCK", True), ("W8A8", True), ("W4A16_ASYM", True)],
)
def test_mxfp8_and_weights_that_were_not_compressed(preset, frozen, tmp_path):
    real = write_compressed(tmp_path, preset, frozen=frozen)[f"{LAYER}.weight"]
    weight = mixprec.from_pretrained(tmp_path).get_parameter(f"{LAYER}.weight")
    assert weight.element_size() == 1
    torch.testing.assert_close(weight + 0, real.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("preset", "spelling"),
    [("FP8_BLOCK", {"block_structure": "128x128"}), ("W8A8", {"strategy": None, "group_size": -1})],
)
def test_older_spellings(preset, spelling, tmp_path):
    def respell(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(spelling)

    write_compressed(tmp_path, preset)
    expected = mixprec.from_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", respell)
    assert_same_model(mixprec.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("key", "note"),
    [
        ("model.layers.0.self_attn.k_proj.k_scale", "quantized cache"),
        ("model.layers.0.self_attn.v_scale", "quantized cache"),
        ("model.layers.2.input_layernorm.weight", "predict further tokens"),
    ],
)
def test_what_transformers_lacks_too_is_ignored_with_a_note(key, note, tmp_path):
    write_compressed(tmp_path, "FP8")
    expected = mixprec.from_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: torch.ones(136)}))
    edit_section(tmp_path, kv_cache_scheme={"num_bits": 8, "type": "float"})
    edit_json(tmp_path / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    with pytest.warns(UserWarning, match=f"{key}.*ignored.*{note}"):
        assert_same_model(mixprec.from_pretrained(tmp_path), expected)


def test_frozen_bf16_weights_get_the_writers_codes(tmp_path):
    real = write_compressed(tmp_path, "W8A8", dtype=torch.bfloat16, frozen=True)[f"{LAYER}.weight"]
    weight = mixprec.from_pretrained(tmp_path).get_parameter(f"{LAYER}.weight")
    assert (weight + 0).bfloat16().equal(real)


def test_modelopts_blocks_and_its_own_config_file(tmp_path):
    real, file = write_blocks(tmp_path), tmp_path / "hf_quant_config.json"
    edit_tensors(tmp_path, replace(SCALE, lambda x: x[:, None, :, None].contiguous()))
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    file.write_text('{"quantization": {"quant_algo": "fp8_pb_wo"}}')
    weight = mixprec.from_pretrained(tmp_path).get_parameter(f"{LAYER}.weight")
    assert (weight + 0).equal(real[f"{LAYER}.weight"].float())
    file.write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ValueError, match="quant_algo 'NVFP4'"):
        mixprec.from_pretrained(tmp_path)


def test_bf16_scales_are_widened_exactly(tmp_path):
    write_compressed(tmp_path, "FP8_DYNAMIC", dtype=torch.bfloat16)
    scale = load_file(tmp_path / "model.safetensors")[f"{LAYER}.weight_scale"]
    model = mixprec.from_pretrained(tmp_path, "fp8", dtype=torch.bfloat16)
    assert scale.dtype == model(TOKENS).logits.dtype == torch.bfloat16
    assert same_bits(model.state_dict()[f"{LAYER}.weight_scale"], scale.float().flatten())


def test_include_adds_layers_and_exclude_widens_them(tmp_path):
    real = write_blocks(tmp_path)
    state = mixprec.from_pretrained(tmp_path, "fp8", include="lm_head", exclude=LAYER).state_dict()
    assert same_bits(state[f"{LAYER}.weight"], real[f"{LAYER}.weight"].float())
    assert state[f"{SKIPPED}.weight"].dtype == torch.float32
    for path in ("lm_head", "model.layers.0.mlp.up_proj"):
        assert state[f"{path}.weight"].dtype == torch.float8_e4m3fn


def test_bf16_widens_everything(tmp_path):
    real = write_blocks(tmp_path)
    state = mixprec.from_pretrained(tmp_path, "bf16").state_dict()
    assert all(same_bits(state[key], weight.float().bfloat16()) for key, weight in real.items())


def test_a_calibration_replaces_dynamic_inputs(tmp_path):
    write_blocks(tmp_path)
    model = llama()
    with mixprec.calibrate(model) as calibration:
        model(TOKENS)
    loaded = mixprec.from_pretrained(tmp_path, "fp8", "static", calibration)
    key = f"{LAYER}.weight_input_scale"
    expected = mixprec.quantize(model, "fp8", "static", calibration).state_dict()[key]
    assert loaded.state_dict()[key] == expected
    with pytest.raises(ValueError, match=r"_proj\.weight' has no input scale"):
        mixprec.from_pretrained(tmp_path, "fp8", "static")


def test_codes_are_not_rounded_again(tmp_path):
    write_blocks(tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors.*not rounded again to torch\.int8"):
        mixprec.from_pretrained(tmp_path, "int8")


def replace(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


SCALE = f"{LAYER}.weight_scale_inv"


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("fp8-block", lambda t: t.pop(SCALE), "weight_scale is missing"),
        ("fp8-block", replace(SCALE, lambda x: x.t().contiguous()), "block of 128 x 128"),
        ("fp8-block", replace(SCALE, lambda x: x[:2].clone()), r"has shape \[2, 2\]"),
        ("fp8-block", replace(SCALE, lambda x: x / 0), "not finite"),
        ("fp8-block", replace(SCALE, lambda x: x.to(torch.int8)), "must be floating"),
        ("fp8-block", replace(f"{LAYER}.weight", lambda x: x.bfloat16()), "is unused"),
        ("fp8-block", replace(f"{LAYER}.weight", lambda x: x.view(torch.int8)), "not declare"),
        ("fp8-block", replace(f"{LAYER}.weight_scale", lambda _: torch.ones(3, 2)), "is unused"),
        ("fp8-block", replace(f"{LAYER}.input_scale", lambda _: torch.ones(1)), "is unused"),
        ("fp8-static", lambda t: t.pop(f"{LAYER}.input_scale"), "input_scale is missing"),
        ("fp8-static", replace(f"{LAYER}.input_scale", lambda x: x * 0), "one positive"),
        ("ct-int8", replace(f"{LAYER}.weight", lambda x: x.float()), "declares it quantized"),
        ("ct-int8", replace(f"{LAYER}.weight_zero_point", lambda _: torch.ones(1)), "not zero"),
        ("ct-int8-asymmetric-static", lambda t: t.pop(f"{LAYER}.input_zero_point"), "missing"),
        ("ct-int8", replace(f"{LAYER}.weight_g_idx", lambda _: torch.zeros(136)), "actorder"),
        ("fp8-ue8m0", replace(f"{LAYER}.scale", lambda x: x | 255), "not finite"),
        ("ct-int8-packed", lambda t: t[f"{LAYER}.weight_shape"].mul_(2), "does not hold"),
    ],
)
def test_damaged_scales(layout, damage, message, tmp_path):
    WRITERS[layout](tmp_path)
    edit_tensors(tmp_path, damage)
    with pytest.raises(ValueError, match=rf"model\.safetensors: '{LAYER}\..*{message}"):
        mixprec.from_pretrained(tmp_path)


def test_unsupported_schemes(tmp_path):
    write_compressed(tmp_path, "W8A8")
    file = tmp_path / "config.json"
    original = file.read_text()

    def group(field, **changes):
        return lambda section: section["config_groups"]["group_0"][field].update(changes)

    for change, message in [
        (group("weights", num_bits=2), r"2-bit int type of weights for the layers \['Linear'\]"),
        (group("weights", symmetric=False), "zero point of 8-bit weights"),
        (group("input_activations", type="float"), "float type of inputs"),
        (group("input_activations", dynamic=False), "static input scale for each token"),
        (group("weights", num_bits=4, type="float"), "FP4"),
        (lambda section: section.update(quant_method="bitsandbytes"), "NF4"),
        (lambda section: section.update(quant_method="mxfp4"), "FP4"),
        (lambda section: section.update(quant_algo="NVFP4"), "quant_algo 'NVFP4'"),
        (lambda section: section.update(quant_method="fp8", expert_dtype="fp4"), "expert_dtype"),
        (lambda section: section.update(quant_method="gptq", bits=3), "gptq with bits 3"),
        (lambda section: section.update(quant_method="awq", version="gemv"), "version 'gemv'"),
        (lambda section: section.update(transform_config={"config_groups": 1}), "transform"),
        (lambda section: section.update(quant_method="hqq"), "quant_method 'hqq'"),
        (lambda section: section.update(config_groups=[1]), "malformed"),
        (lambda section: section["ignore"].append("re:("), "malformed"),
    ]:
        file.write_text(original)
        edit_json(file, lambda config, change=change: change(config["quantization_config"]))
        with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
            mixprec.from_pretrained(tmp_path)


def test_patterns_in_ignore_lists(tmp_path):
    write_compressed(tmp_path, "W8A8")
    expected = mixprec.from_pretrained(tmp_path)

    def ignore(*patterns):
        change = {"ignore": patterns}
        edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(change))

    ignore("re:.*head", r"re:.*\.0\.self_attn\.o_")
    assert_same_model(mixprec.from_pretrained(tmp_path), expected)
    ignore("lm_head", SKIPPED, r"re:.*\.1\.mlp\.up")
    with pytest.raises(ValueError, match=f"{LAYER}.*does not declare"):
        mixprec.from_pretrained(tmp_path)


def test_an_ignore_list_with_names_that_have_since_changed(tmp_path):
    write_compressed(tmp_path, "W8A8")
    expected = mixprec.from_pretrained(tmp_path)
    change = {"ignore": ["output", SKIPPED.replace("model.", "model.decoder.")]}
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(change))
    assert_same_model(mixprec.from_pretrained(tmp_path), expected)
