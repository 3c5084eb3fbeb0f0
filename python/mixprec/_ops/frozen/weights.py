"""Weights to 8 bits and back: real value = stored value x scale."""

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._ops.checks import is_plain

WEIGHT_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]  # It names a precision, and no tensor has it.

_PIECE = 1 << 18  # values that are held in float32 at a time
_LEAST_SCALE = 2.0**-126  # the least normal float32


def quantize_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Contiguous codes, and a float32 scale for each index of dimension 0.

    A channel with a NaN or an infinity gets a NaN scale, so that its outputs show it.
    """
    limit = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    codes = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    scales = torch.ones(len(weight), dtype=torch.float32, device=weight.device)
    if weight.numel() == 0:
        return codes, scales
    # Stock's operations are slower, but they are the ones that a tracer can see.
    is_direct = is_plain(weight, codes, None)
    is_usual = weight.dtype in FLOAT_DTYPES and weight.is_contiguous() and not weight.is_neg()
    if is_direct and is_usual and dtype == torch.int8:
        _C.round_to_int8(weight, codes, scales, torch.get_num_threads())
        return codes, scales
    rows = min(len(weight), max(1, _PIECE // weight[0].numel()))
    buffer = weight.new_empty((2, rows, *weight.shape[1:]), dtype=torch.float32)
    for piece, code, scale in zip(
        weight.detach().split(rows), codes.split(rows), scales.split(rows), strict=True
    ):
        values, magnitudes = buffer[:, : len(piece)].view(2, len(piece), -1)
        values.view(piece.shape).copy_(piece)
        amax = torch.abs(values, out=magnitudes).amax(1)
        step = torch.where(amax == 0, 1.0, (amax / limit).clamp(min=_LEAST_SCALE))
        scale.copy_(torch.where(amax.isfinite(), step, torch.nan))
        # No quotient passes the limit by more than a rounding, so none needs a clamp.
        values.div_(scale[:, None]).nan_to_num_(0.0)
        if is_direct and dtype != torch.int8:
            _C.cast(values, code.view(values.shape), None, True, torch.get_num_threads())
        else:
            code.view(values.shape).copy_(values.round_() if dtype == torch.int8 else values)
    return codes, scales


def dequantize_weight(
    codes: Tensor, scales: Tensor, block_rows: int = 0, block_cols: int = 0
) -> Tensor:
    """In float32. The last block along either side may be partial."""
    if not block_rows:
        return codes.float() * scales.reshape(-1, *[1] * (codes.dim() - 1))
    rows = torch.arange(codes.shape[0], device=codes.device) // block_rows
    cols = torch.arange(codes.shape[1], device=codes.device) // block_cols
    return codes.float() * scales[rows][:, cols]
