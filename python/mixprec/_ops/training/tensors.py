"""Results, and what is kept for a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.recycling import recycled

_LARGEST_E4M3 = 448.0


def new_tensor(
    shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> Tensor:
    """Dense, with its dimensions in that order from the outermost on."""
    order = range(len(shape)) if order is None else order
    return recycled(torch.empty_permuted(shape, tuple(order), dtype=dtype, device="cpu"))


def dense(tensor: Any) -> Any:
    """It passes None on."""
    return None if tensor is None else tensor.resolve_neg().contiguous()


def keep(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """In ``dtype`` if that is narrower, with the scale that restores its values."""
    if dtype.itemsize >= tensor.dtype.itemsize:
        return tensor, 1.0
    values, threads, scale = dense(tensor), torch.get_num_threads(), None
    if dtype.itemsize == 1:
        amax = max(_C.amax(values, threads), 2.0**-100)
        scale = values.new_tensor(amax / _LARGEST_E4M3, dtype=torch.float32)
    kept = new_tensor(tensor.shape, dtype)
    _C.cast(values, kept, scale, True, threads)
    return kept, 1.0 if scale is None else scale.item()
