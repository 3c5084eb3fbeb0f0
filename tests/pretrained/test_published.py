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
from support.contract import relative_error

# Beside torch 2.9 only older versions install.
compressed_tensors = pytest.importorskip("compressed_tensors", minversion="0.21")
ct = compressed_tensors.quantization

LAYER = "model.layers.1.mlp.up_proj"
SKIPPED = "model.layers.0.self_attn.o_proj"
INPUT_RANGE = torch.tensor(-4.0), torch.tensor(6.0)


def block_maxima(weight, rows, cols):
    bands = weight.abs().split(rows)
    return torch.tensor([[block.max() for block in band.split(cols, 1)] for band in bands])


def spread(scale, shape, block):
    """A float64 scale for each value."""
    scale = scale.double().reshape(-(-shape[0] // block[0]), -1)
    return torch.kron(scale, torch.ones(block, dtype=torch.float64))[: shape[0], : shape[1]]


def block_of(strategy, shape):
    blocks = {"tensor": shape, "channel": (1, shape[1]), "block": (128, 128), "group": (1, 8)}
    return tuple(blocks[strategy])


def uneven_llama(**changes):
    """Neighbouring blocks differ in size, so a misplaced scale shows."""
    model = llama(**changes)
    with torch.no_grad():
        for layer in model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight[128:] *= 3
                layer.weight[:, 128:] *= 0.4
    return model


def write_compressed(folder, preset, weights=None, inputs=None, dtype=torch.float32):
    """The package does all but observe ranges. Returns its own decompressed weights."""
    model = uneven_llama().to(dtype)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    for field, changes in (("weights", weights), ("input_activations", inputs)):
        if changes:
            setattr(scheme, field, ct.QuantizationArgs(**changes))
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", SKIPPED])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            maxima = block_maxima(
                layer.weight.detach(), *block_of(scheme.weights.strategy, layer.weight.shape)
            )
            scale = ct.utils.calculate_qparams(-maxima, maxima, scheme.weights)[0]
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            scale, zero_point = ct.utils.calculate_qparams(*INPUT_RANGE, scheme.input_activations)
            layer.input_scale.data.copy_(scale)
            layer.input_zero_point.data.copy_(zero_point)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {key: x.clone() for key, x in model.state_dict().items() if key.endswith(".weight")}


def write_fp8(folder, strategy, scale_name, section, input_name=None):
    """Layouts whose own writers need a GPU. Returns the float64 weights."""
    model, real = uneven_llama(), {}

    def compress(tensors):
        for key, weight in list(tensors.items()):
            real[key], path = weight.double(), key.removesuffix(".weight")
            if not path.endswith("_proj") or path == SKIPPED:
                continue
            block = block_of(strategy, weight.shape)
            scale = block_maxima(weight, *block) / 448
            scales = spread(scale, weight.shape, block)
            tensors[key] = (weight / scales).float().to(torch.float8_e4m3fn)
            tensors[f"{path}.{scale_name}"] = scale.squeeze() if strategy == "tensor" else scale
            real[key] = tensors[key].double() * scales
            if input_name:
                tensors[f"{path}.{input_name}"] = torch.tensor(6 / 448)

    model.save_pretrained(folder)
    edit_tensors(folder, compress)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=section))
    return real


def write_blocks(folder):
    section = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    section |= {"weight_block_size": [128, 128], "modules_to_not_convert": [SKIPPED]}
    return write_fp8(folder, "block", "weight_scale_inv", section)


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
WRITERS = {
    "ct-fp8-static": lambda f: write_compressed(f, "FP8"),
    "ct-fp8-channel": lambda f: write_compressed(f, "FP8_DYNAMIC"),
    "ct-fp8-block": lambda f: write_compressed(f, "FP8_BLOCK"),
    "ct-int8": lambda f: write_compressed(f, "W8A8"),
    "ct-int8-static": lambda f: write_compressed(f, "W8A8", inputs={"strategy": "tensor"}),
    "ct-int8-asymmetric-static": lambda f: write_compressed(
        f, "W8A8", inputs={"strategy": "tensor", "symmetric": False}
    ),
    "ct-int8-block": lambda f: write_compressed(
        f, "W8A8", {"strategy": "block", "block_structure": [128, 128]}
    ),
    "ct-int8-packed": lambda f: write_compressed(f, "W8A16", {"strategy": "channel"}),
    "ct-int8-packed-group": lambda f: write_compressed(f, "W8A16", {"group_size": 8}),
    "fp8-block": write_blocks,
    "fp8-static": lambda f: write_fp8(f, "tensor", "weight_scale", STATIC_FP8, "input_scale"),
    "fp8-inv-static": lambda f: write_fp8(
        f, "tensor", "weight_scale_inv", STATIC_FP8, "activation_scale"
    ),
    "fp8-undeclared": lambda f: write_fp8(f, "channel", "weight_scale", None),
    "fp8-fbgemm": lambda f: write_fp8(f, "channel", "weight_scale", {"quant_method": "fbgemm_fp8"}),
}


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
        ("fp8-block", replace(SCALE, lambda x: x.to(torch.uint8)), "must be floating"),
        ("fp8-block", replace(f"{LAYER}.weight", lambda x: x.bfloat16()), "is unused"),
        ("fp8-block", replace(f"{LAYER}.weight", lambda x: x.view(torch.int8)), "not declare"),
        ("fp8-block", replace(f"{LAYER}.weight_scale", lambda _: torch.ones(3, 2)), "is unused"),
        ("fp8-block", replace(f"{LAYER}.input_scale", lambda _: torch.ones(1)), "is unused"),
        ("fp8-static", lambda t: t.pop(f"{LAYER}.input_scale"), "input_scale is missing"),
        ("fp8-static", replace(f"{LAYER}.input_scale", lambda x: x * 0), "one positive"),
        ("ct-int8", replace(f"{LAYER}.weight", lambda x: x.float()), "declares it quantized"),
        ("ct-int8", replace(f"{LAYER}.weight_zero_point", lambda _: torch.ones(1)), "not zero"),
        ("ct-int8-asymmetric-static", lambda t: t.pop(f"{LAYER}.input_zero_point"), "missing"),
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
        (group("weights", num_bits=4), r"4-bit int type of weights for the layers \['Linear'\]"),
        (group("weights", symmetric=False), "zero point of weights"),
        (group("input_activations", type="float"), "float type of inputs"),
        (group("input_activations", dynamic=False), "static input scale for each token"),
        (lambda section: section.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (lambda section: section.update(transform_config={"config_groups": 1}), "transform"),
        (lambda section: section.update(quant_method="gptq"), "quant_method 'gptq'"),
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
