"""Times runs beside a fixed product, whose time tells how fast the machine is just then."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mixprec._tools import timing

_SIDE = 512
_STRETCH_SECONDS = 0.05  # of runs between products, which disturb the caches
_MOST_PRODUCTS = 10
_LEAST_CORRELATION = 0.5


class Sample(NamedTuple):
    seconds: float
    pace: float  # the product's seconds


def _pace(products: int) -> float:
    matrix = torch.ones(_SIDE, _SIDE, dtype=torch.float32, device="cpu")
    result, start = matrix @ matrix, time.perf_counter()
    for _ in range(products):
        torch.mm(matrix, matrix, out=result)
    return (time.perf_counter() - start) / products


def stretch(side: timing.Side) -> list[Sample]:
    """One long run, or several short ones."""
    runs = [timing.sample(side)]
    deadline = time.perf_counter() + _STRETCH_SECONDS - runs[0]
    while time.perf_counter() < deadline:
        runs.append(timing.sample(side))
    pace = _pace(min(2 + int(runs[0] / _STRETCH_SECONDS), _MOST_PRODUCTS))
    return [Sample(seconds, pace) for seconds in runs]


def steadied(samples: Sequence[Sample], fp32: Sequence[Sample]) -> list[float]:
    """Their seconds at the usual pace, if fp32's have followed it. Work that waits does not."""
    unchanged = [x.seconds for x in samples]
    if len({x.pace for x in fp32}) <= timing.MIN_ROUNDS or len({x.seconds for x in fp32}) == 1:
        return unchanged
    paces, seconds = [math.log(x.pace) for x in fp32], [math.log(x.seconds) for x in fp32]
    if statistics.correlation(paces, seconds) < _LEAST_CORRELATION:
        return unchanged
    # Both are noisy, so a least-squares slope would be too flat.
    power = min(statistics.stdev(seconds) / statistics.stdev(paces), 1.0)
    usual = statistics.median(x.pace for x in fp32)
    return [x.seconds * (usual / x.pace) ** power for x in samples]
