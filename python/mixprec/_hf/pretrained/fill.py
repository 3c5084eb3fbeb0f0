"""Reading a planned model's tensors, and rounding each before the next is read."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.utils.logging import tqdm

from mixprec._core.numerics import FP8_DTYPES
from mixprec._core.selection import select
from mixprec._core.system import release_freed_memory
from mixprec._hf.pretrained.files import aligned_copy
from mixprec._hf.pretrained.names import assign, owner
from mixprec._hf.pretrained.plan import Planned
from mixprec._hf.pretrained.request import HALF_DTYPES, Request
from mixprec._ops.frozen import DYNAMIC, INT4, STATIC, WEIGHT_DTYPES, Scheme
from mixprec._quantization import int4, layers
from mixprec._quantization.layers import InputMode
from mixprec._quantization.quantize import ACTIVATIONS, whole_weights
from mixprec._quantization.static import static_modes, takes_scale
from mixprec.nn._conversion.kinds import has_quantized_form

# 16 MiB in fp32. A judgement: that is little beside a model, and spares a call for each bias.
_VALUES_BETWEEN_TRIMS = 1 << 22


class Choices(NamedTuple):
    # By its first name, the precision of each tensor that ends up frozen.
    dtypes: dict[str, torch.dtype]
    modes: dict[int, InputMode]  # by each layer's id
    group_size: int = 0


def rounds_floats(planned: list[Planned], request: Request) -> bool:
    """A quantized checkpoint left its float layers so on purpose. Only ``include`` rounds them."""
    is_wanted = request.include is not None or not any(item.rounded for item in planned)
    return is_wanted and request.dtype in (*WEIGHT_DTYPES, INT4)


def choose(model: Module, planned: list[Planned], request: Request) -> Choices:
    if request.dtype in HALF_DTYPES:
        return Choices({}, {})
    chosen = _kept_frozen(model, planned, request)
    dtypes = {name: item.rounded.dtype for name, item in chosen.items() if item.rounded}
    if request.dtype and rounds_floats(planned, request):
        wanted = select(model, has_quantized_form, request.include, request.exclude)
        weights = {id(getattr(tie[0], name)) for name, tie in whole_weights(model, wanted)}
        options = request.dtype, request.group_size, int4.head_ids(model)
        for item in planned:
            layer, name = owner(model, first := item.names[0])
            if item.rounded is None and id(getattr(layer, name)) in weights:
                chosen[first] = item
                dtypes[first] = int4.precision_for(_layers(model, item), name, *options)
    return Choices(dtypes, _input_modes(model, chosen, dtypes, request), request.group_size)


def fit(model: Module, planned: list[Planned], choices: Choices, request: Request) -> None:
    """Reads the weights that were rounded to 4 bits again, now that the model can run."""

    def progress(weights: list[int4.Fitted]) -> Iterator[int4.Fitted]:
        for weight in tqdm(weights, desc="Fitting 4-bit groups"):
            yield weight
            release_freed_memory()

    weights = [
        int4.Fitted(owner(model, item.names[0])[1], _layers(model, item), item.source.read)
        for item in planned
        if item.rounded is None and choices.dtypes.get(item.names[0]) is INT4
    ]
    int4.fit(model, weights, request.group_size, request.calibration, choices.modes, progress)


def fill(model: Module, planned: list[Planned], choices: Choices) -> None:
    values = 0
    for item in tqdm(planned, desc="Reading weights") if planned else ():
        if item.names[0] in choices.dtypes:
            _fill_frozen(model, item, choices)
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
        stored = item.rounded.read()
        values = stored.as_stock(stored.dequantized(), layers.is_transposed(layer))
    cast = aligned_copy(values, getattr(layer, attribute).dtype)
    if cast.dtype == torch.float16 and _overflowed(values, cast):
        raise item.source.error("has values beyond the range of fp16; use bf16")
    assign(model, item.names, cast)


def _overflowed(values: Tensor, cast: Tensor) -> bool:
    return bool(values[cast.isinf()].isfinite().any())


def _fill_frozen(model: Module, item: Planned, choices: Choices) -> None:
    tie = _layers(model, item)
    if item.rounded is None:
        stored = layers.round_weight(
            tie, item.source.read(), choices.dtypes[item.names[0]], choices.group_size
        )
    else:
        stored = item.rounded.read()
    layers.freeze(tie, owner(model, item.names[0])[1], stored, choices.modes)


def _layers(model: Module, item: Planned) -> list[Module]:
    return list(dict.fromkeys(owner(model, name)[0] for name in item.names))


def _kept_frozen(model: Module, planned: list[Planned], request: Request) -> dict[str, Planned]:
    """By their first names."""
    allowed = select(model, has_quantized_form, None, request.exclude)
    frozen = [layer for item in planned if item.rounded for layer in _layers(model, item)]
    allowed_ids, blocked = set(map(id, allowed)), layers.skip_reasons(model, frozen)
    chosen = {}
    widened: dict[str, list[str]] = {}
    has_4_bits = any(item.rounded and item.rounded.dtype is INT4 for item in planned)
    for item in planned:
        tie = _layers(model, item)
        if item.rounded is None or not allowed_ids.issuperset(map(id, tie)):
            continue
        if reason := next((blocked[id(layer)] for layer in tie if id(layer) in blocked), None):
            widened.setdefault(reason, []).append(item.source.key)
            continue
        dtype, wanted = item.rounded.dtype, request.dtype
        is_wanted = wanted in (None, dtype) or (wanted in FP8_DTYPES and dtype in FP8_DTYPES)
        stays_int8 = layers.is_tied_head(tie) or (wanted is INT4 and has_4_bits)
        if not (is_wanted or (dtype is torch.int8 and stays_int8)):
            raise item.source.error(
                f"is {dtype}, and is not rounded again to {request.dtype};"
                " pass the stored precision, or None"
            )
        chosen[item.names[0]] = item
    for reason, (key, *rest) in widened.items():
        message = f"{key!r} and {len(rest)} more are widened to floats, since {reason}"
        warnings.warn(message, stacklevel=1)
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
            if dtypes[item.names[0]] is INT4 and request.activations == "static":
                raise item.source.error("is 4-bit, and so cannot have a static input")
            if request.calibration is not None and request.activations == "static":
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
