"""Matching a calibration to a model's layers."""

import os
import warnings

import torch
from torch import nn

from mixprec._ops.frozen import DYNAMIC, Scheme
from mixprec._quantization.calibration import Calibration, as_calibration
from mixprec._quantization.layers import InputMode
from mixprec.nn._conversion.classes import class_after_revert
from mixprec.nn._conversion.kinds import has_quantized_form, is_mixture, wraps_stock

_IN_ATTENTION = "dynamic, since a calibration does not look inside attention"
_EXPERTS = "dynamic, since each expert sees other tokens"
_WRAPPED = "dynamic, since its own forward may change the input that a calibration sees"
_UNVISITED = "dynamic, since the calibration saw no input other than zero"


def takes_scale(module: nn.Module) -> bool:
    """Whether it is a kind of layer that has an entry in a calibration."""
    is_other_kind = isinstance(module, nn.Embedding | nn.MultiheadAttention) or is_mixture(module)
    return has_quantized_form(module) and not is_other_kind


def static_modes(
    model: nn.Module,
    layers: list[nn.Module],
    calibration: Calibration | str | os.PathLike[str],
    dtype: torch.dtype,
) -> dict[int, InputMode]:
    """By each layer's id. A layer that cannot have a static input gets a dynamic one."""
    calibration = as_calibration(calibration)
    names = _entry_names(model, calibration)
    first_names = {id(module): name for name, module in model.named_modules()}
    attention = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    modes = {
        id(layer): InputMode(Scheme(DYNAMIC), _IN_ATTENTION)
        for parent in attention
        for layer in (parent, parent.out_proj)
        if id(layer) not in names
    }
    unvisited = []
    for layer in layers:
        if is_mixture(layer):
            modes[id(layer)] = InputMode(Scheme(DYNAMIC), _EXPERTS)
        if id(layer) in modes or not takes_scale(layer):
            continue
        if wraps_stock(class_after_revert(layer)):
            modes[id(layer)] = InputMode(Scheme(DYNAMIC), _WRAPPED)
            continue
        if id(layer) not in names:
            raise calibration.fault(first_names[id(layer)], "its scale is missing")
        entry = calibration.layers[names[id(layer)]]
        scheme = None if entry is None else entry.scheme(dtype)
        if scheme is not None:
            modes[id(layer)] = InputMode(scheme)
        else:
            modes[id(layer)] = InputMode(Scheme(DYNAMIC), _UNVISITED)
            unvisited.append(names[id(layer)])
    if unvisited:
        warnings.warn(f"the inputs of the layers {unvisited} stay {_UNVISITED}", stacklevel=3)
    return modes


def _entry_names(model: nn.Module, calibration: Calibration) -> dict[int, str]:
    """By a layer's id, the name of its entry. Entries of excluded layers are no fault."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names: dict[int, str] = {}
    for name in calibration.layers:
        layer = modules.get(name)
        if layer is None or not takes_scale(layer):
            raise calibration.fault(name, "its scale is unused: the model has no such layer")
        if (other := names.setdefault(id(layer), name)) != name:
            raise calibration.fault(name, f"its scale is unused: it is the layer {other!r} too")
        calibration._check_shape(name, weight_shape(layer))
    return names


def weight_shape(layer: nn.Module) -> list[int] | None:
    weight = layer._parameters.get("weight")
    return None if weight is None or nn.parameter.is_lazy(weight) else list(weight.shape)
