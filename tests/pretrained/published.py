"""Writers of tiny checkpoints in published layouts."""

import pytest
import torch

from pretrained.checkpoints import edit_json, edit_tensors, llama

# Beside torch 2.9 only older versions install.
compressed_tensors = pytest.importorskip("compressed_tensors", minversion="0.21")
ct = compressed_tensors.quantization

LAYER = "model.layers.1.mlp.up_proj"
SKIPPED = "model.layers.0.self_attn.o_proj"
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256}
INPUT_RANGE = torch.tensor(-4.0), torch.tensor(6.0)


def edit_section(folder, **changes):
    edit_json(
        folder / "config.json", lambda c: c.setdefault("quantization_config", {}).update(changes)
    )


def block_maxima(weight, rows, cols):
    bands = weight.abs().split(rows)
    return torch.tensor([[block.max() for block in band.split(cols, 1)] for band in bands])


def spread(scale, shape, block):
    """A float64 scale for each value."""
    scale = scale.double().reshape(-(-shape[0] // block[0]), -1)
    return torch.kron(scale, torch.ones(block, dtype=torch.float64))[: shape[0], : shape[1]]


def block_of(strategy, shape):
    blocks = {"tensor": shape, "channel": (1, shape[1]), "block": (128, 128), "mx": (1, 32)}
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


def write_compressed(folder, preset, weights=None, inputs=None, dtype=torch.float32, frozen=False):
    """The package does all but observe ranges. Returns its own decompressed weights."""
    model = uneven_llama(**WHOLE_GROUPS if preset.startswith(("W4", "MX")) else {}).to(dtype)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    for field, changes in (("weights", weights), ("input_activations", inputs)):
        if changes:
            setattr(scheme, field, ct.QuantizationArgs(**changes))
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", SKIPPED])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            size, shape = scheme.weights.group_size or -1, layer.weight.shape
            block = (1, size) if size > 0 else block_of(scheme.weights.strategy, shape)
            maxima = block_maxima(layer.weight.detach(), *block)
            minima = -maxima if scheme.weights.symmetric else -maxima * torch.rand_like(maxima)
            scale, zero_point = ct.utils.calculate_qparams(minima, maxima, scheme.weights)
            if not scheme.weights.symmetric:
                layer.weight_zero_point.data.copy_(zero_point)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            scale, zero_point = ct.utils.calculate_qparams(*INPUT_RANGE, scheme.input_activations)
            layer.input_scale.data.copy_(scale)
            layer.input_zero_point.data.copy_(zero_point)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    if frozen:
        model.save_pretrained(folder)
    compressor.compress_model(model)
    if not frozen:
        model.save_pretrained(folder)
    compressor.update_config(folder)
    if frozen:
        edit_section(folder, quantization_status="frozen")
    compressor.decompress_model(model)
    return {key: x.clone() for key, x in model.state_dict().items() if key.endswith(".weight")}


def write_fp8(folder, strategy, scale_name, section, input_name=None, e8m0=False, model=None):
    """Layouts whose own writers need a GPU. Returns the float64 weights."""
    model, real = model or uneven_llama(), {}

    def compress(tensors):
        for key, weight in list(tensors.items()):
            real[key], path = weight.double(), key.removesuffix(".weight")
            if (
                not key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
                or path == SKIPPED
            ):
                continue
            block = block_of(strategy, weight.shape)
            scale = block_maxima(weight, *block) / 448
            scale = scale.log2().ceil().exp2() if e8m0 else scale
            scales = spread(scale, weight.shape, block)
            tensors[key] = (weight / scales).float().to(torch.float8_e4m3fn)
            scale = (scale.log2() + 127).byte() if e8m0 else scale
            tensors[f"{path}.{scale_name}"] = scale.squeeze() if strategy == "tensor" else scale
            real[key] = tensors[key].double() * scales
            if input_name:
                tensors[f"{path}.{input_name}"] = torch.tensor(6 / 448)

    model.save_pretrained(folder)
    edit_tensors(folder, compress)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=section))
    return real


def words_of(values):
    """Eight to an int32, along the last dimension. A negative one borrows from its neighbour."""
    places = 16 ** torch.arange(8)
    return (values.long().unflatten(-1, (-1, 8)) * places).sum(-1).int()


def write_gptq(folder, model, version="gptq", desc_act=False, before=lambda tensors: None):
    """Random codes in groups of 32. Returns the float64 weights."""
    real = {}

    def compress(tensors):
        before(tensors)
        for key in [
            key
            for key in tensors
            if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
        ]:
            (rows, cols), path = tensors.pop(key).shape, key.removesuffix("weight")
            groups = torch.arange(cols) // 32
            if desc_act:  # Matrices with the same input have the same order.
                seed = torch.Generator().manual_seed(cols + sum(map(ord, path.rsplit(".", 2)[0])))
                groups = groups[torch.randperm(cols, generator=seed)]
            codes, zeros = (
                torch.randint(16, (rows, cols)),
                torch.randint(16, (-(-cols // 32), rows)),
            )
            scales = (torch.rand(zeros.shape) / 200).half()
            real[key] = scales.double()[groups].t() * (codes - zeros[groups].t())
            tensors[path + "qweight"] = words_of(codes).t().contiguous()
            tensors[path + "qzeros"] = words_of(zeros - int(version == "gptq"))
            tensors[path + "scales"], tensors[path + "g_idx"] = scales, groups.int()
            tensors.setdefault(path + "bias", torch.zeros(rows))

    model.save_pretrained(folder)
    edit_tensors(folder, compress)
    edit_section(
        folder,
        quant_method="gptq",
        bits=4,
        group_size=32,
        desc_act=desc_act,
        checkpoint_format=version,
    )
    return real


def write_blocks(folder):
    section = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    section |= {"weight_block_size": [128, 128], "modules_to_not_convert": [SKIPPED]}
    return write_fp8(folder, "block", "weight_scale_inv", section)


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
DYNAMIC_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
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
    "fp8-ue8m0": lambda f: write_fp8(
        f, "block", "scale", DYNAMIC_FP8 | {"scale_fmt": "ue8m0"}, e8m0=True
    ),
    "fp8-usual-block": lambda f: write_fp8(f, "block", "qscale_weight", DYNAMIC_FP8),
    "fp8-mx": lambda f: write_fp8(
        f, "mx", "weight_scale_inv", {"quant_method": "mxfp8"}, e8m0=True
    ),
    "fp8-modelopt-static": lambda f: write_fp8(
        f, "tensor", "weight_scale", MODELOPT, "input_scale"
    ),
    "fp8-modelopt-channel": lambda f: write_fp8(
        f, "channel", "weight_scale", {"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    ),
    "fp8-undeclared": lambda f: write_fp8(f, "channel", "weight_scale", None),
    "fp8-fbgemm": lambda f: write_fp8(f, "channel", "weight_scale", {"quant_method": "fbgemm_fp8"}),
}
