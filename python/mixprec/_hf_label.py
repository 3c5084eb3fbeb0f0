"""Saying in a transformers model's config that it is quantized, so that its folder loads again."""

import sys
from typing import Any

from torch.nn import Module

from .nn._quantized_layer import QuantizedLayer

METHOD = "mixprec"
# The classes that are saved under the model's own names. For others, transformers renames, joins
# and permutes tensors on saving, and codes would part from their scales.
UNRENAMED = "unrenamed"


def is_label(section: Any) -> bool:
    return isinstance(section, dict) and section.get("quant_method") == METHOD


def update_labels(model: Module) -> None:
    """For each transformers model inside ``model``, since any of them may be saved."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    parts: list[Any] = [part for part in model.modules() if isinstance(part, base)]
    labels: dict[int, dict[str, Any]] = {}  # by the config, which parts often share
    for part in parts:
        precisions = {x._mp_precision() for x in part.modules() if isinstance(x, QuantizedLayer)}
        if not precisions:
            if vars(part).get("_weight_conversions") == []:
                del part._weight_conversions
            continue
        part._weight_conversions = []
        old: Any = labels.get(id(part.config), getattr(part.config, "quantization_config", None))
        others = old.get(UNRENAMED, []) if is_label(old) else []
        labels[id(part.config)] = {
            "quant_method": METHOD,
            "precision": "fp8" if "fp8" in precisions else "int8",
            UNRENAMED: sorted({type(part).__name__, *others}),
        }
    for part in parts:
        if id(part.config) in labels:
            part.config.quantization_config = labels[id(part.config)]
        elif is_label(vars(part.config).get("quantization_config")):
            del part.config.quantization_config
