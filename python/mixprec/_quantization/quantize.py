"""``quantize``: freezing a model's weights at 8 bits."""

import os
import warnings
from typing import TypeVar

import torch
from torch import nn

from .._arguments import Precision, check_model
from .._ops.frozen import DYNAMIC, GROUPED, STATIC, UNROUNDED, WEIGHT_DTYPES, Scheme
from .._selection import Patterns, select
from ..nn._classes import is_quantizable
from ..nn._quantized_layer import QuantizedLayer
from .calibration import Calibration
from .layers import finish, install, is_transposed, obstacles, round_weight
from .static import static_schemes

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_ACTIVATIONS = {"dynamic": GROUPED, "per_row": DYNAMIC, "static": STATIC, None: UNROUNDED}


def quantize(
    model: _Model,
    precision: Precision = "int8",
    activations: str | None = "dynamic",
    calibration: Calibration | str | os.PathLike[str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> _Model:
    """Freeze the weights of the model's layers at 8 bits, in place, and return the model.

    ``activations`` says how inputs are rounded: "dynamic", the faster and coarser "per_row",
    "static" with the ranges of a ``calibration`` or its file, or None for not at all.
    ``report`` lists the layers that were left out. After an error the model is unchanged.
    """
    check_model(model)
    dtype, mode = parse_dtype(precision), parse_activations(activations)
    if mode == STATIC and calibration is None:
        raise ValueError("activations='static' needs a calibration; see mixprec.calibrate")
    if mode != STATIC and calibration is not None:
        raise ValueError(f"a calibration needs activations='static', got {activations!r}")
    ties = whole_ties(model, select(model, is_quantizable, include, exclude))
    layers = [layer for tie in ties for layer in tie]
    schemes = {} if calibration is None else static_schemes(model, layers, calibration, dtype)
    if not ties:
        warnings.warn(
            "mixprec.quantize found no layer to quantize; print(mixprec.report(model)) says why",
            stacklevel=2,
        )
        return model
    rounded = [round_weight(tie, tie[0].get_parameter("weight"), dtype) for tie in ties]
    usual = Scheme(GROUPED if mode == STATIC else mode), None
    for tie, stored in zip(ties, rounded, strict=True):
        install(tie, stored, *zip(*(schemes.get(id(layer), usual) for layer in tie), strict=True))
    finish(model)
    return model


def parse_dtype(precision: Precision) -> torch.dtype:
    dtype = _DTYPES.get(precision) if isinstance(precision, str) else precision
    if dtype not in WEIGHT_DTYPES:
        raise ValueError(
            f"precision must be 'int8', 'fp8' or a matching torch dtype, got {precision!r}"
        )
    return dtype


def parse_activations(activations: str | None) -> int:
    if not isinstance(activations, str | None) or activations not in _ACTIVATIONS:
        raise ValueError(
            f"activations must be 'dynamic', 'per_row', 'static' or None, got {activations!r}"
        )
    return _ACTIVATIONS[activations]


def whole_ties(model: nn.Module, chosen: list[nn.Module]) -> list[list[nn.Module]]:
    """The chosen layers that can be quantized, grouped by the weight that they share.

    A weight stays as it is unless all its holders are among them: nothing is untied.
    """
    blocked = obstacles(model)
    able = {id(x) for x in chosen if id(x) not in blocked and not isinstance(x, QuantizedLayer)}
    holders: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders.setdefault(id(parameter), []).append((module, name))
    return [
        [layer for layer, _ in tie]
        for tie in holders.values()
        if all(id(layer) in able and name == "weight" for layer, name in tie)
        and len({is_transposed(layer) for layer, _ in tie}) == 1
    ]
