"""Observers: each turns any number of batches into one result, in bounded memory."""

import math

import torch
from torch import Tensor

from mixprec._quantization.ranges import Range


class MinMax:
    """The extremes of all batches. Each observer ignores NaN, infinity and batches of zeros."""

    def __init__(self) -> None:
        self._range: Range | None = None

    def observe(self, input: Tensor) -> None:
        if input.is_nested:
            input = torch.cat([part.detach().flatten() for part in input.unbind()])
        if input.layout != torch.strided:  # Zeros do not matter to any scale.
            input = input.detach().to_sparse().coalesce().values()
        if input.numel() == 0 or input.is_meta:
            return
        values = input.detach().float()
        low, high = float(values.amin()), float(values.amax())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.observe(values[values.isfinite()])
        elif low or high:
            self._add(values, Range(low, high))

    def range(self) -> Range | None:
        return self._range

    def _add(self, values: Tensor, batch: Range) -> None:
        seen = self._range or batch
        self._range = Range(min(seen.min, batch.min), max(seen.max, batch.max))


class MeanSquares:
    """Of each feature, as a byte: how many eighths of an octave it lies under the largest."""

    _STEPS = 8

    def __init__(self) -> None:
        self._sums: Tensor | int = 0

    def observe(self, input: Tensor) -> bytes | None:
        """The result so far. None until there has been a finite value other than zero."""
        if input.is_nested:
            input = torch.cat([x.detach().reshape(-1, x.shape[-1]) for x in input.unbind()])
        if input.is_meta or input.dim() == 0 or input.numel() == 0:
            return None
        rows = input.detach().to_dense().reshape(-1, input.shape[-1]).nan_to_num(0.0, 0.0, 0.0)
        if isinstance(self._sums, Tensor) and len(self._sums) != rows.shape[1]:
            return None  # The layer is about to refuse it.
        sums = self._sums = self._sums + rows.float().square().sum(0).double().nan_to_num(0.0, 0.0)
        if not sums.any():
            return None
        steps = (sums.max() / sums).log2() * self._STEPS
        return steps.round().clamp(max=255).byte().numpy().tobytes()

    @classmethod
    def decoded(cls, result: bytes) -> Tensor:
        levels = torch.tensor(list(result), dtype=torch.float64, device="cpu")
        return (levels / -cls._STEPS).exp2().float()


class MovingAverage(MinMax):
    """Averages the batches' extremes. It starts as a plain mean, or the first would dominate."""

    def __init__(self, momentum: float = 0.01) -> None:
        super().__init__()
        self._momentum, self._batches = momentum, 0

    def _add(self, values: Tensor, batch: Range) -> None:
        self._batches += 1
        seen, share = self._range or batch, max(self._momentum, 1 / self._batches)
        self._range = Range(
            *(old * (1 - share) + new * share for old, new in zip(seen, batch, strict=True))
        )


class Percentile(MinMax):
    """The extremes, cut off at a percentile of the magnitudes that are not zero.

    A magnitude's bin is the leading bits of its float32 form. So the bins never move, the order
    of the batches does not matter, and the result is at most 1/64 too large.
    """

    _DROPPED_BITS = 17  # of 23 fraction bits
    _PIECE = 1 << 20  # values at a time, so that each temporary tensor takes 4 MiB

    def __init__(self, percentile: float = 99.99) -> None:
        super().__init__()
        self._percentile = percentile
        self._counts = torch.zeros(1 << (31 - self._DROPPED_BITS), dtype=torch.int64, device="cpu")

    def _add(self, values: Tensor, batch: Range) -> None:
        counts = self._counts
        for piece in values.flatten().split(self._PIECE):
            bins = piece.abs().view(torch.int32) >> self._DROPPED_BITS
            counts = counts + torch.bincount(bins, minlength=len(counts))
        self._counts = counts
        super()._add(values, batch)

    def range(self) -> Range | None:
        if self._range is None:
            return None
        below = self._counts[1:].cumsum(0)
        last_bin = 1 + int((below < math.ceil(int(below[-1]) * self._percentile / 100)).sum())
        edge = torch.tensor((last_bin + 1) << self._DROPPED_BITS, dtype=torch.int32, device="cpu")
        limit = float(edge.view(torch.float32))
        return Range(*(min(max(end, -limit), limit) for end in self._range))
