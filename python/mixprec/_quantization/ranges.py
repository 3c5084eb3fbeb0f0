"""What a calibration holds for one layer, and the static scale that follows from it."""

from typing import NamedTuple

import numpy
import torch

from mixprec._ops.frozen import SIGNED, STATIC, Scheme

LARGEST = torch.finfo(torch.float32).max
_LEAST_SCALE = torch.finfo(torch.float32).tiny


def _static(scale: float, zero_point: int = SIGNED) -> Scheme:
    # As a state dict holds it, so that a reloaded layer rounds in the same way.
    return Scheme(STATIC, float(numpy.float32(min(max(scale, _LEAST_SCALE), LARGEST))), zero_point)


class Range(NamedTuple):
    """Real values, which suit either precision."""

    min: float
    max: float

    def scheme(self, dtype: torch.dtype) -> Scheme | None:
        amax = max(-self.min, self.max)
        if amax == 0:
            return None
        if dtype != torch.int8:
            return _static(amax / torch.finfo(dtype).max)
        return _static(amax / 255, 0) if self.min >= 0 else _static(amax / 127)


class Step(NamedTuple):
    """An int8 grid: real value = (code - zero_point) x scale. No zero point means signed codes."""

    scale: float
    zero_point: int | None = None

    def scheme(self, dtype: torch.dtype) -> Scheme | None:
        zero = self.zero_point
        if dtype == torch.int8:
            return _static(self.scale, SIGNED if zero is None else zero)
        steps = 127 if zero is None else max(zero, 255 - zero)
        return _static(self.scale * steps / torch.finfo(dtype).max)


def covering(steps: list[Step]) -> Step | None:
    """One grid for all calls of a layer."""
    if len(set(steps)) < 2 or all(step.zero_point is None for step in steps):
        return max(steps, key=lambda step: step.scale, default=None)
    grids = [(scale, 128 if zero is None else zero) for scale, zero in steps]
    below = max(scale * zero for scale, zero in grids)
    scale = (below + max(scale * (255 - zero) for scale, zero in grids)) / 255
    return Step(scale, round(below / scale))


def is_shape(value: object) -> bool:
    return type(value) is list and all(type(size) is int and size >= 0 for size in value)
