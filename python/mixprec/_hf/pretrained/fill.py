"""Reading a planned model's tensors, and rounding each before the next is read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.utils.logging import tqdm

from mixprec._core.heap import release_freed_memory
from mixprec._core.selection import select
from mixprec._hf.pretrained.files import aligned_copy
from mixprec._hf.pretrained.names import assign, owner
from mixprec._hf.pretrained.plan import Planned
from mixprec._hf.pretrained.request import HALF_DTYPES, Request
from mixprec._ops.frozen import DYNAMIC, STATIC, WEIGHT_DTYPES, Scheme
from mixprec._quantization import layers
from mixprec._quantization.layers import InputMode
from mixprec._quantization.quantize import ACTIVATIONS, whole_weights
from mixprec._quantization.static import static_modes, takes_scale
from mixprec.nn._conversion.kinds import has_quantized_form

# 16 MiB in fp32. A judgement: that is little beside a model, and spares a call for each bias.
_VALUES_BETWEEN_TRIMS = 1 << 22


class Choices(NamedTuple):
    # By its first name, the dtype of each tensor that ends at 8 bits.
    dtypes: dict[str, torch.dtype]
    modes: dict[int, InputMode]  # by each layer's id


def rounds_floats(planned: list[Planned], request: Request) -> bool:
    """An 8-bit checkpoint's float layers were left so on purpose. Only ``include`` rounds them."""
    is_wanted = request.include is not None or not any(item.rounded for item in planned)
    return is_wanted and request.dtype in WEIGHT_DTYPES


def choose(model: Module, planned: list[Planned], request: Request) -> Choices:
    if request.dtype in HALF_DTYPES:
        return Choices({}, {})
    chosen = _kept_at_8_bits(model, planned, request)
    dtypes = {name: item.source.dtype for name, item in chosen.items()}
    if request.dtype and rounds_floats(planned, request):
        wanted = select(model, has_quantized_form, request.include, request.exclude)
        weights = {id(getattr(tie[0], name)) for name, tie in whole_weights(model, wanted)}
        for item in planned:
            if item.rounded is None and id(getattr(*owner(model, item.names[0]))) in weights:
                chosen[item.names[0]], dtypes[item.names[0]] = item, request.dtype
    return Choices(dtypes, _input_modes(model, chosen, dtypes, request))


def fill(model: Module, planned: list[Planned], choices: Choices) -> None:
    values = 0
    for item in tqdm(planned, desc="Reading weights") if planned else ():
        if item.names[0] in choices.dtypes:
            _fill_8_bits(model, item, choices)
        else:
            _fill_float(model, item)
        values += math.prod(item.source.shape)
        if values >= _VALUES_BETWEEN_TRIMS or item is planned[-1]:
            release_freed_memory()
            values = 0


def _fill_float(model: Module, item: Planned) -> None:
    layer, attribute = owner(model, item.names[0])
    if item.rounded is None:
        values = item.source.read()
    else:
        values = item.rounded.read().dequantized()
        values = values.t() if layers.is_transposed(layer) else values
    cast = aligned_copy(values, getattr(layer, attribute).dtype)
    if cast.dtype == torch.float16 and _overflowed(values, cast):
        raise item.source.error("has values beyond the range of fp16; use bf16")
    assign(model, item.names, cast)


def _overflowed(values: Tensor, cast: Tensor) -> bool:
    return bool(values[cast.isinf()].isfinite().any())


def _fill_8_bits(model: Module, item: Planned, choices: Choices) -> None:
    tie = _layers(model, item)
    if item.rounded is None:
        stored = layers.round_weight(tie, item.source.read(), choices.dtypes[item.names[0]])
    else:
        stored = item.rounded.read()
    layers.freeze(tie, owner(model, item.names[0])[1], stored, choices.modes)


def _layers(model: Module, item: Planned) -> list[Module]:
    return list(dict.fromkeys(owner(model, name)[0] for name in item.names))


def _kept_at_8_bits(model: Module, planned: list[Planned], request: Request) -> dict[str, Planned]:
    """By their first names."""
    allowed = select(model, has_quantized_form, None, request.exclude)
    frozen = [layer for item in planned if item.rounded for layer in _layers(model, item)]
    allowed_ids, blocked = set(map(id, allowed)), layers.skip_reasons(model, frozen)
    chosen = {}
    for item in planned:
        tie = _layers(model, item)
        if item.rounded is None or not allowed_ids.issuperset(map(id, tie)):
            continue
        if reason := next((blocked[id(layer)] for layer in tie if id(layer) in blocked), None):
            raise item.source.error(f"cannot stay at 8 bits: {reason}. Exclude it to widen it")
        is_integer = item.source.dtype == torch.int8
        differs = request.dtype is not None and is_integer != (request.dtype == torch.int8)
        if differs and not (is_integer and layers.is_tied_head(tie)):
            raise item.source.error(
                f"is {item.source.dtype}, and is not rounded again to {request.dtype};"
                " pass the stored precision, or None"
            )
        chosen[item.names[0]] = item
    return chosen


def _input_modes(
    model: Module, chosen: dict[str, Planned], dtypes: dict[str, torch.dtype], request: Request
) -> dict[int, InputMode]:
    modes: dict[int, InputMode] = {}
    by_dtype: dict[torch.dtype, list[Module]] = {}
    for item in chosen.values():
        own = item.rounded.schemes if item.rounded else [Scheme(DYNAMIC)] * len(item.names)
        for name, scheme in zip(item.names, own, strict=True):
            layer = owner(model, name)[0]
            if request.calibration is not None:
                by_dtype.setdefault(dtypes[item.names[0]], []).append(layer)
            elif request.activations == "static":
                if scheme.activations != STATIC and takes_scale(layer):
                    raise item.source.error(
                        "has no input scale, so activations='static' needs a calibration;"
                        " see mixprec.calibrate"
                    )
            elif request.activations != "auto":
                scheme = Scheme(ACTIVATIONS[request.activations])
            modes[id(layer)] = InputMode(scheme)
    for dtype, calibrated in by_dtype.items():
        assert request.calibration is not None
        modes |= static_modes(model, calibrated, request.calibration, dtype)
    return modes
