"""Saying in a transformers model's config that it is quantized, so that its folder loads again."""

import sys
from typing import Any

from torch.nn import Module

from mixprec.nn._frozen.base import QuantizedLayer

METHOD = "mixprec"
# The classes that are saved under the model's own names. For others, transformers renames, joins
# and permutes tensors on saving, and codes would part from their scales.
UNRENAMED = "unrenamed"


def is_label(section: Any) -> bool:
    return isinstance(section, dict) and section.get("quant_method") == METHOD


def update_labels(model: Module) -> None:
    """For each transformers model inside ``model``, since any of them may be saved."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    parts: list[tuple[Any, set[str]]] = [
        (part, {x._mp_precision() for x in part.modules() if isinstance(x, QuantizedLayer)})
        for part in model.modules()
        if isinstance(part, base)
    ]
    # Parts often share a config. The one with the most precisions has the last word.
    for part, precisions in sorted(parts, key=lambda pair: len(pair[1])):
        old: Any = getattr(part.config, "quantization_config", None)
        label = dict(old) if is_label(old) else {"quant_method": METHOD}
        classes = set(label.get(UNRENAMED) or ()) - {type(part).__name__}
        if precisions:
            part._weight_conversions = []
            classes.add(type(part).__name__)
            label["precision"] = "fp8" if "fp8" in precisions else "int8"
        elif vars(part).get("_weight_conversions") == []:
            del part._weight_conversions
        if classes:
            part.config.quantization_config = label | {UNRENAMED: sorted(classes)}
        elif is_label(old):
            del part.config.quantization_config
