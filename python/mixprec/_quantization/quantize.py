"""``quantize``: freezing a model's weights at 8 bits, or at 4."""

import os
import warnings
from typing import TypeVar

import torch
from torch import nn

from mixprec._core.checks import check_model
from mixprec._core.numerics import Precision
from mixprec._core.rollback import change_modules
from mixprec._core.selection import Patterns, scope
from mixprec._ops.frozen import DYNAMIC, INT4, PER_ROW, STATIC, UNROUNDED, WEIGHT_DTYPES, Scheme
from mixprec._ops.frozen.int4 import check_group_size
from mixprec._quantization.calibration import Calibration, as_calibration
from mixprec._quantization.int4 import DEFAULT_GROUP_SIZE, Fitted, fit, head_ids, precision_for
from mixprec._quantization.layers import (
    InputMode,
    adapt_model,
    freeze,
    is_transposed,
    round_weight,
    skip_reasons,
)
from mixprec._quantization.static import static_modes
from mixprec.nn._conversion.bypasses import update_fast_paths
from mixprec.nn._conversion.coverage import warn_if_much_is_left
from mixprec.nn._conversion.kinds import has_quantized_form, weight_names
from mixprec.nn._frozen.base import QuantizedLayer

_Model = TypeVar("_Model", bound=nn.Module)
# By a parameter's id, each module that holds it and the name under which it does.
_Holders = dict[int, list[tuple[nn.Module, str]]]

PRECISIONS = {"int8": torch.int8, "int4": INT4, "fp8": torch.float8_e4m3fn}
ACTIVATIONS = {"dynamic": DYNAMIC, "per_row": PER_ROW, "static": STATIC, None: UNROUNDED}


def quantize(
    model: _Model,
    precision: Precision = "int8",
    activations: str | None = "dynamic",
    calibration: Calibration | str | os.PathLike[str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    group_size: int | None = None,
) -> _Model:
    """Freeze the weights of the model's layers at 8 or 4 bits, in place, and return the model.

    ``activations`` says how inputs are rounded: "dynamic", the faster and coarser "per_row",
    "static" with the ranges of a ``calibration`` or its file, or None for not at all.
    "int4" has a scale for each ``group_size`` inputs, by default 32, and fits them to a
    ``calibration``, or in a language model to random tokens.
    ``report`` lists the layers that were left out. After an error the model is unchanged.
    """
    check_model(model)
    dtype, mode = _parse_dtype(precision), parse_activations(activations)
    check_calibration_is_used(dtype, activations, calibration)
    size = parse_group_size(dtype, group_size)
    if dtype is INT4 and calibration is not None:
        calibration = as_calibration(calibration)
    if mode == STATIC and calibration is None:
        raise ValueError("activations='static' needs a calibration; see mixprec.calibrate")
    wanted = scope(model, has_quantized_form, include, exclude)
    chosen = list(filter(has_quantized_form, wanted))
    weights = whole_weights(model, chosen)
    layers = [layer for _, tie in weights for layer in tie]
    modes = dict.fromkeys(map(id, layers), InputMode(Scheme(DYNAMIC if mode == STATIC else mode)))
    if mode == STATIC and calibration is not None:
        modes |= static_modes(model, layers, calibration, dtype)
    if not weights:
        reasons = why_not_quantized(model)
        why = "; ".join(dict.fromkeys(reasons[id(x)] for x in chosen if id(x) in reasons))
        message = "mixprec.quantize found no layer to quantize"
        warnings.warn(f"{message}: {why}" if why else message, stacklevel=2)
        return model
    heads = head_ids(model) if dtype is INT4 else set()
    rounded, fitted = [], []
    for name, tie in weights:
        weight, own = tie[0].get_parameter(name), precision_for(tie, name, dtype, size, heads)
        rounded.append(round_weight(tie, weight, own, size))
        if own is INT4:
            fitted.append(Fitted(name, tie, weight.detach))

    def change() -> None:
        for name, tie in weights:
            freeze(tie, name, rounded.pop(0), modes)
        update_fast_paths(model)
        fit(model, fitted, size, calibration, modes)
        adapt_model(model)

    change_modules(model, change)
    warn_if_much_is_left(model, wanted)
    return model


def _parse_dtype(precision: Precision) -> torch.dtype:
    dtype = PRECISIONS.get(precision) if isinstance(precision, str) else precision
    if dtype not in (*WEIGHT_DTYPES, INT4):
        raise ValueError(
            f"precision must be 'int8', 'int4', 'fp8' or a matching torch dtype, got {precision!r}"
        )
    return dtype


def parse_activations(activations: str | None) -> int:
    if not isinstance(activations, str | None) or activations not in ACTIVATIONS:
        raise ValueError(
            f"activations must be 'dynamic', 'per_row', 'static' or None, got {activations!r}"
        )
    return ACTIVATIONS[activations]


def check_calibration_is_used(dtype: object, activations: str | None, calibration: object) -> None:
    if dtype is INT4 and activations == "static":
        raise ValueError("int4 has no static inputs; its calibration serves the weights")
    if dtype is not INT4 and calibration is not None and activations != "static":
        raise ValueError(f"a calibration needs activations='static', got {activations!r}")


def parse_group_size(dtype: object, size: int | None) -> int:
    if size is None:
        return DEFAULT_GROUP_SIZE
    if dtype is not INT4:
        raise ValueError("group_size applies only to the precision 'int4'")
    check_group_size(size)
    return size


def whole_weights(model: nn.Module, chosen: list[nn.Module]) -> list[tuple[str, list[nn.Module]]]:
    """Each weight to quantize, as its name and the layers that hold it.

    A weight stays as it is unless all its holders can be quantized: nothing is untied.
    """
    holders, skipped = _holders(model), skip_reasons(model)
    floats = [layer for layer in chosen if not isinstance(layer, QuantizedLayer)]
    able = {id(layer) for layer in floats if weight_names(layer) == ["weight"]}
    # Attention and experts, whose weights are quantized together or not at all.
    others = [
        layer
        for layer in floats
        if not (id(layer) in able or id(layer) in skipped or _is_tied(layer, holders))
    ]
    able -= skip_reasons(model, others).keys()
    return [(name, [layer]) for layer in others for name in weight_names(layer)] + [
        ("weight", [layer for layer, _ in tie])
        for tie in holders.values()
        if all(id(layer) in able and name == "weight" for layer, name in tie)
        and len({is_transposed(layer) for layer, _ in tie}) == 1
    ]


def why_not_quantized(model: nn.Module) -> dict[int, str]:
    """By a layer's id, what would keep ``quantize`` from it if it alone were chosen."""
    holders, reasons = _holders(model), skip_reasons(model)
    for layer in filter(has_quantized_form, model.modules()):
        if isinstance(layer, QuantizedLayer):
            reasons[id(layer)] = "it is quantized already"
        elif id(layer) not in reasons and _is_tied(layer, holders):
            reasons[id(layer)] = "its weight is tied, and not all of its holders were quantized"
    return reasons


def _holders(model: nn.Module) -> _Holders:
    holders: _Holders = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders.setdefault(id(parameter), []).append((module, name))
    return holders


def _is_tied(layer: nn.Module, holders: _Holders) -> bool:
    return any(len(holders[id(layer._parameters[name])]) > 1 for name in weight_names(layer))
