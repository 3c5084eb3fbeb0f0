"""Paired timing: two calls alternate in one process, so that drift slows both alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Call = Callable[[], object]

MIN_PAIRS = 3
# Short calls repeat for this long in one sample, which hides the clock's own cost.
SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Comparison:
    """Seconds per call. Samples with the same index were taken back to back."""

    ours: list[float]
    peer: list[float]

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]

    @property
    def speedup(self) -> float:
        """The median of the paired ratios: above 1, ours is faster."""
        return statistics.median(self.ratios)

    @property
    def spread(self) -> tuple[float, float]:
        """The lower and upper quartiles of the paired ratios."""
        lower, _, upper = statistics.quantiles(self.ratios, method="inclusive")
        return lower, upper

    @property
    def our_seconds(self) -> float:
        return statistics.median(self.ours)

    @property
    def peer_seconds(self) -> float:
        return statistics.median(self.peer)

    @property
    def extra_seconds(self) -> float:
        """The median of the paired differences, ours less the peer's."""
        pairs = zip(self.ours, self.peer, strict=True)
        return statistics.median(ours - peer for ours, peer in pairs)


def seconds_per_call(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _warm_up(call: Call) -> int:
    """Pay the first-call costs, and return how many calls fill one sample."""
    call()
    return math.ceil(SAMPLE_SECONDS / seconds_per_call(call))


def compare(ours: Call, peer: Call, budget: float) -> Comparison:
    """Time both calls for about `budget` seconds in all, and at least MIN_PAIRS times each."""
    result = Comparison([], [])
    sides = [(ours, _warm_up(ours), result.ours), (peer, _warm_up(peer), result.peer)]
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + budget
        while len(result.ours) < MIN_PAIRS or time.perf_counter() < deadline:
            for call, repeats, samples in sides:
                samples.append(seconds_per_call(call, repeats))
            sides.reverse()  # Neither side always inherits the other's cache.
    finally:
        if was_collecting:
            gc.enable()
    return result


def largest_affordable(make_call: Callable[[int], Call], size: int, limit: float) -> int:
    """The largest of size, size/2, size/4... (down to about 16) whose call fits `limit` seconds.

    It works upwards, so a peer that would take minutes at full size is never run there.
    """
    sizes = [size]
    while sizes[-1] >= 32:
        sizes.append(sizes[-1] // 2)
    while len(sizes) > 1:
        call = make_call(sizes[-1])
        call()
        if 2 * seconds_per_call(call) > limit:
            break
        sizes.pop()
    return sizes[-1]
