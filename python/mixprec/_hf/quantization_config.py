"""Saying in a transformers model's config that it is quantized, so that its folder loads again."""

import functools
import sys
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from mixprec._hf.models import pretrained_models, unsupported
from mixprec.nn._frozen.base import QuantizedLayer

METHOD = "mixprec"
# The key of the classes that are saved under the model's own names. For others, transformers
# renames, joins and permutes tensors on saving, which would separate codes from their scales.
UNRENAMED = "unrenamed"


def is_ours(section: Any) -> bool:
    """Whether mixprec wrote this ``quantization_config``."""
    return isinstance(section, dict) and section.get("quant_method") == METHOD


def update_configs(model: Module) -> None:
    """Adds or removes our ``quantization_config`` in each transformers model inside ``model``."""
    parts = [
        (part, {x._mp_precision() for x in part.modules() if isinstance(x, QuantizedLayer)})
        for part in pretrained_models(model)
    ]
    # Parts often share a config. The one with the most precisions writes last.
    for part, precisions in sorted(parts, key=lambda pair: len(pair[1])):
        old: Any = getattr(part.config, "quantization_config", None)
        section = dict(old) if is_ours(old) else {"quant_method": METHOD}
        classes = set(section.get(UNRENAMED) or ()) - {type(part).__name__}
        if precisions:
            if not _saving_follows_the_models_rules():
                cause = "it may rename and rearrange frozen weights"
                warnings.warn(unsupported("save_pretrained", cause), stacklevel=1)
            part._weight_conversions = []
            classes.add(type(part).__name__)
            section["precision"] = next((x for x in ("int4", "fp8") if x in precisions), "int8")
        elif vars(part).get("_weight_conversions") == []:
            del part._weight_conversions
        if classes:
            part.config.quantization_config = section | {UNRENAMED: sorted(classes)}
        elif is_ours(old):
            del part.config.quantization_config


@functools.cache
def _saving_follows_the_models_rules() -> bool:
    """Whether ``_weight_conversions`` still decides how tensors are renamed on saving."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None:  # Before version 5, nothing was renamed.
        return True
    try:
        rules = [loading.WeightRenaming("saved", "own")]
        model = SimpleNamespace(_weight_conversions=rules, config=None)
        return "saved" in loading.revert_weight_conversion(model, {"own": torch.empty(0)})
    except (AttributeError, TypeError):
        return False
