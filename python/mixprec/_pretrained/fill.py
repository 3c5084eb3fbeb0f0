"""Reading a planned model's tensors, and rounding each before the next is read."""

import math
import os
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.frozen import GROUPED, STATIC, Scheme
from .._quantization import Calibration, layers
from .._quantization.quantize import whole_weights
from .._quantization.static import static_schemes, takes_scale
from .._selection import Patterns, select
from .files import kept
from .memory import trimming
from .plan import Step
from .skeleton import assign, owner


class Request(NamedTuple):
    """None leaves a choice to the checkpoint."""

    dtype: torch.dtype | None
    activations: int | None
    calibration: Calibration | str | os.PathLike[str] | None
    include: Patterns
    exclude: Patterns


def fill_float(model: Module, step: Step) -> None:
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


def fill_quantized(model: Module, steps: list[Step], request: Request) -> None:
    chosen = _choose(model, steps, request)
    schemes = _schemes(model, chosen, request)
    for step in trimming(steps):
        if step.names[0] not in chosen:
            fill_float(model, step)
            continue
        tie = _layers(model, step)
        if step.rounded is None:
            assert request.dtype is not None
            stored = layers.round_weight(tie, step.source.read(), request.dtype)
        else:
            stored = step.rounded.read()
        settings, notes = zip(*(schemes[id(layer)] for layer in tie), strict=True)
        layers.install(tie, stored, settings, notes, owner(model, step.names[0])[1])
    layers.finish(model)


def _layers(model: Module, step: Step) -> list[Module]:
    return list(dict.fromkeys(owner(model, name)[0] for name in step.names))


def _choose(model: Module, steps: list[Step], request: Request) -> dict[str, Step]:
    """The steps that end at 8 bits, by their first names."""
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

    is_quantized = any(step.rounded for step in steps)
    if is_quantized and request.include is None:
        return chosen  # Its publisher left the other layers out on purpose.
    if request.dtype is None:
        raise ValueError(
            f"{steps[0].source.parts[0].file.parent} has float weights to round, so precision must"
            " be 'int8', 'fp8', 'bf16' or 'fp16'"
        )
    wanted = select(model, layers.has_quantized_form, request.include, request.exclude)
    weights = {id(getattr(tie[0], name)) for name, tie in whole_weights(model, wanted)}
    for step in steps:
        if step.rounded is None and id(getattr(*owner(model, step.names[0]))) in weights:
            chosen[step.names[0]] = step
    if not weights:
        warnings.warn(
            "mixprec.from_pretrained found no layer to quantize;"
            " print(mixprec.report(model)) says why",
            stacklevel=5,
        )
    elif request.include is None and request.exclude is None:
        _warn_if_much_is_left(steps, chosen)
    return chosen


def _warn_if_much_is_left(steps: list[Step], chosen: dict[str, Step]) -> None:
    sizes = {step.names[0]: math.prod(step.source.shape) for step in steps}
    left = {name: size for name, size in sizes.items() if name not in chosen}
    if (share := sum(left.values()) / max(1, sum(sizes.values()))) > 0.25:
        warnings.warn(
            f"{share:.0%} of the model's values, such as {next(iter(left))!r}, are in no layer that"
            " can be quantized; dtype=torch.bfloat16 holds them in 16 bits",
            stacklevel=5,
        )


def _schemes(
    model: Module, chosen: dict[str, Step], request: Request
) -> dict[int, tuple[Scheme, str | None]]:
    """By each layer's id: its scheme, and the reason if that is not the requested one."""
    schemes: dict[int, tuple[Scheme, str | None]] = {}
    by_dtype: dict[torch.dtype, list[Module]] = {}
    for step in chosen.values():
        own = step.rounded.schemes if step.rounded else [Scheme(GROUPED)] * len(step.names)
        for name, scheme in zip(step.names, own, strict=True):
            layer = owner(model, name)[0]
            if request.calibration is not None:
                dtype = request.dtype if step.rounded is None else step.source.dtype
                assert dtype is not None
                by_dtype.setdefault(dtype, []).append(layer)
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
