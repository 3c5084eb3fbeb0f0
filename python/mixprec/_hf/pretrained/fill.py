"""Reading a planned model's tensors, and rounding each before the next is read."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.utils.logging import tqdm

from mixprec._core.selection import select
from mixprec._hf.pretrained.files import kept
from mixprec._hf.pretrained.names import assign, owner
from mixprec._hf.pretrained.plan import Step
from mixprec._hf.pretrained.request import HALVES, Request
from mixprec._ops.frozen import DYNAMIC, STATIC, WEIGHT_DTYPES, Scheme
from mixprec._quantization import layers
from mixprec._quantization.quantize import whole_weights
from mixprec._quantization.static import static_schemes, takes_scale

_VALUES_BETWEEN_TRIMS = 1 << 22


class Choices(NamedTuple):
    # By its first name, the dtype of each tensor that ends at 8 bits.
    dtypes: dict[str, torch.dtype]
    # By each layer's id: its scheme, and the reason if that is not the requested one.
    schemes: dict[int, tuple[Scheme, str | None]]


def rounds_floats(steps: list[Step], request: Request) -> bool:
    """The publisher of an 8-bit checkpoint left the other layers out on purpose."""
    is_wanted = request.include is not None or not any(step.rounded for step in steps)
    return is_wanted and request.dtype in WEIGHT_DTYPES


def choose(model: Module, steps: list[Step], request: Request) -> Choices:
    if request.dtype in HALVES:
        return Choices({}, {})
    chosen = _kept_at_8_bits(model, steps, request)
    dtypes = {name: step.source.dtype for name, step in chosen.items()}
    if request.dtype and rounds_floats(steps, request):
        wanted = select(model, layers.has_quantized_form, request.include, request.exclude)
        weights = {id(getattr(tie[0], name)) for name, tie in whole_weights(model, wanted)}
        for step in steps:
            if step.rounded is None and id(getattr(*owner(model, step.names[0]))) in weights:
                chosen[step.names[0]], dtypes[step.names[0]] = step, request.dtype
    return Choices(dtypes, _schemes(model, chosen, dtypes, request))


def fill(model: Module, steps: list[Step], choices: Choices) -> None:
    # glibc would keep the freed read buffers: they lie between the weights, not atop its heap.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)
    values = 0
    for step in tqdm(steps, desc="Reading weights") if steps else ():
        if step.names[0] in choices.dtypes:
            _fill_8_bits(model, step, choices)
        else:
            _fill_float(model, step)
        values += math.prod(step.source.shape)
        if values >= _VALUES_BETWEEN_TRIMS or step is steps[-1]:
            trim(ctypes.c_size_t(0))
            values = 0


def _fill_float(model: Module, step: Step) -> None:
    layer, attribute = owner(model, step.names[0])
    if step.rounded is None:
        values = step.source.read()
    else:
        values = step.rounded.read().dequantized()
        values = values.t() if layers.is_transposed(layer) else values
    cast = kept(values, getattr(layer, attribute).dtype)
    if cast.dtype == torch.float16 and _overflowed(values, cast):
        raise step.source.error("has values beyond the range of fp16; use bf16")
    assign(model, step.names, cast)


def _overflowed(values: Tensor, cast: Tensor) -> bool:
    return bool(values[cast.isinf()].isfinite().any())


def _fill_8_bits(model: Module, step: Step, choices: Choices) -> None:
    tie = _layers(model, step)
    if step.rounded is None:
        stored = layers.round_weight(tie, step.source.read(), choices.dtypes[step.names[0]])
    else:
        stored = step.rounded.read()
    schemes, notes = zip(*(choices.schemes[id(layer)] for layer in tie), strict=True)
    layers.install(tie, stored, schemes, notes, owner(model, step.names[0])[1])


def _layers(model: Module, step: Step) -> list[Module]:
    return list(dict.fromkeys(owner(model, name)[0] for name in step.names))


def _kept_at_8_bits(model: Module, steps: list[Step], request: Request) -> dict[str, Step]:
    """By their first names."""
    allowed = select(model, layers.has_quantized_form, None, request.exclude)
    frozen = [layer for step in steps if step.rounded for layer in _layers(model, step)]
    allowed_ids, blocked = set(map(id, allowed)), layers.obstacles(model, frozen)
    chosen = {}
    for step in steps:
        tie = _layers(model, step)
        if step.rounded is None or not allowed_ids.issuperset(map(id, tie)):
            continue
        if reason := next((blocked[id(layer)] for layer in tie if id(layer) in blocked), None):
            raise step.source.error(f"cannot stay at 8 bits: {reason}. Exclude it to widen it")
        is_integer = step.source.dtype == torch.int8
        differs = request.dtype is not None and is_integer != (request.dtype == torch.int8)
        if differs and not (is_integer and layers.is_tied_head(tie)):
            raise step.source.error(
                f"is {step.source.dtype}, and is not rounded again to {request.dtype};"
                " pass the stored precision, or None"
            )
        chosen[step.names[0]] = step
    return chosen


def _schemes(
    model: Module, chosen: dict[str, Step], dtypes: dict[str, torch.dtype], request: Request
) -> dict[int, tuple[Scheme, str | None]]:
    schemes: dict[int, tuple[Scheme, str | None]] = {}
    by_dtype: dict[torch.dtype, list[Module]] = {}
    for step in chosen.values():
        own = step.rounded.schemes if step.rounded else [Scheme(DYNAMIC)] * len(step.names)
        for name, scheme in zip(step.names, own, strict=True):
            layer = owner(model, name)[0]
            if request.calibration is not None:
                by_dtype.setdefault(dtypes[step.names[0]], []).append(layer)
            elif request.activations == STATIC:
                if scheme.activations != STATIC and takes_scale(layer):
                    raise step.source.error(
                        "has no input scale, so activations='static' needs a calibration;"
                        " see mixprec.calibrate"
                    )
            elif request.activations is not None:
                scheme = Scheme(request.activations)
            schemes[id(layer)] = scheme, None
    for dtype, calibrated in by_dtype.items():
        assert request.calibration is not None
        schemes |= static_schemes(model, calibrated, request.calibration, dtype)
    return schemes
