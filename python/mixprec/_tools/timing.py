"""Paired timing: all sides take turns in one process, so that drift slows them alike."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

Call = Callable[[], object]

MIN_ROUNDS = 3  # The fewest that give quartiles of their own.
# Short calls repeat for this long in one sample, which evens out the scheduler's noise.
SAMPLE_SECONDS = 0.005


class Side(NamedTuple):
    call: Call
    # Entered around each sample, outside the timing.
    around: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


class Comparison(NamedTuple):
    """Seconds per call. Samples with the same index are from the same round."""

    ours: list[float]
    peer: list[float]

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(self.ours, self.peer, strict=False)]

    @property
    def speedup(self) -> float:
        """The median of the paired ratios: above 1, ours is faster."""
        return statistics.median(self.ratios)

    @property
    def quartiles(self) -> tuple[float, float] | None:
        if len(self.ratios) < MIN_ROUNDS:
            return None
        lower, _, upper = statistics.quantiles(self.ratios, method="inclusive")
        return lower, upper


def sample(side: Side) -> float:
    """Seconds per call."""
    with side.around():
        calls, elapsed, start = 0, 0.0, time.perf_counter()
        while elapsed < SAMPLE_SECONDS:
            side.call()
            calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls


def alternate(ours: Sequence[Side], peers: Sequence[Side], budget: float) -> list[list[Comparison]]:
    """Compare each of ours with each peer, for `budget` seconds and at least MIN_ROUNDS rounds.

    Stock bf16 can be tens of times slower than the rest. So a peer sits out once it has taken a
    second and the whole budget by itself, at under half the speed of every side of ours.
    """
    our_samples: list[list[float]] = [[] for _ in ours]
    peer_samples: list[list[float]] = [[] for _ in peers]
    turns = list(zip([*ours, *peers], our_samples + peer_samples, strict=True))
    for side, _ in turns:
        sample(side)  # First calls allocate state and choose kernels.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + budget
        while len(our_samples[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
            for side, samples in turns:
                samples.append(sample(side))
            slow = 2 * max(map(min, our_samples))
            turns = [(side, s) for side, s in turns if min(s) < slow or sum(s) < max(budget, 1)]
            # Reversing would let only the first and last sides follow themselves, on a warm cache.
            turns = turns[1:] + turns[:1]
    finally:
        if was_collecting:
            gc.enable()
    return [[Comparison(mine, theirs) for theirs in peer_samples] for mine in our_samples]
