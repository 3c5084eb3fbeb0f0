"""Making our layers stock again."""

from collections.abc import Iterable

import torch
from torch.nn import Module, Parameter

from mixprec.nn._conversion.classes import change_class, class_after_revert
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._frozen.weight import FrozenWeight
from mixprec.nn._layer import ConvertedLayer, OwnLayer


def make_stock(modules: Iterable[Module]) -> None:
    """Frozen weights become float parameters, also in stock layers that were tied to them."""
    decoded: dict[Stored, Parameter] = {}
    changes = []
    # Quantized layers first, since they know whether the weight was trainable.
    for module in sorted(modules, key=lambda module: "_mp_frozen" not in vars(module)):
        frozen = vars(module).get("_mp_frozen", {})
        parameters: dict[str, Parameter] = {}
        for name, weight in module._parameters.items():
            if isinstance(weight, FrozenWeight):
                if weight.stored not in decoded:
                    trainable = name in frozen and frozen[name].was_trainable
                    decoded[weight.stored] = _decoded(weight, trainable)
                parameters[name] = decoded[weight.stored]
        if parameters or isinstance(module, OwnLayer):
            changes.append((module, parameters, class_after_revert(module)))
    for module, parameters, cls in changes:
        if isinstance(module, ConvertedLayer):
            module._mp_unconfigure()
        vars(module).pop("_mp_frozen", None)
        module._parameters.update(parameters)
        change_class(module, cls)


def _decoded(weight: FrozenWeight, trainable: bool) -> Parameter:
    if weight.is_meta and not weight.scales.is_meta:
        raise RuntimeError(
            "a quantized weight is offloaded, and cannot be decoded; bring it back first with "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
        )
    with torch.inference_mode(False):
        return Parameter(weight.dequantize(), trainable)
