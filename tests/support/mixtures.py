"""Modules of experts from transformers, one for each form of its experts interface."""

import importlib

import torch
import transformers

EXPERTS = 6
# The model's folder, its config and its class.
FORMS = {
    "gated": ("qwen3_moe", "Qwen3MoeConfig", "Qwen3MoeExperts"),
    "interleaved-transposed-biased": ("gpt_oss", "GptOssConfig", "GptOssExperts"),
    "ungated": ("nemotron_h", "NemotronHConfig", "NemotronHExperts"),
    "clamped": ("deepseek_v4", "DeepseekV4Config", "DeepseekV4Experts"),
    "normed": ("muse_spark", "MuseSparkTextConfig", "MuseSparkExperts"),
}


def experts(form="gated", width=64, inner=48):
    folder, config_name, name = FORMS[form]
    config = getattr(transformers, config_name)()
    for key, value in list(vars(config).items()):
        if key in ("num_local_experts", "num_experts", "n_routed_experts"):
            setattr(config, key, EXPERTS)
        elif "intermediate_size" in key:
            setattr(config, key, inner)
        elif value and key in ("hidden_size", "moe_latent_size", "moe_hidden_size"):
            setattr(config, key, width)
    config._experts_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    layer = getattr(module, name)(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return layer


def routed(tokens, width=64, choices=2):
    """The last expert gets no rows."""
    indices = torch.rand(tokens, EXPERTS - 1).topk(choices).indices
    return torch.randn(tokens, width), indices, torch.rand(tokens, choices)
