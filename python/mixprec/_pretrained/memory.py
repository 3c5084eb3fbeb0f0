"""Keeping the memory that loading leaves behind close to the size of the model."""

import ctypes
import math
from collections.abc import Iterator

from .plan import Step

_VALUES_BETWEEN_TRIMS = 1 << 22


def trimming(steps: list[Step]) -> Iterator[Step]:
    """The steps, with freed memory given back to the system every so often, and at the end.

    glibc would keep it: freed read buffers lie between the weights, not at the top of its heap.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)
    values = 0
    for step in steps:
        yield step
        values += math.prod(step.source.shape)
        if values >= _VALUES_BETWEEN_TRIMS or step is steps[-1]:
            trim(ctypes.c_size_t(0))
            values = 0
