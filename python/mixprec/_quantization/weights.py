"""Rounding a float weight to the form in which it is stored."""

import torch
from torch import Tensor

from .._ops.frozen import quantize_weight
from ..nn._frozen_weight import Stored

_PIECE = 1 << 18  # values that are held in float32 at a time


def store(weight: Tensor, dtype: torch.dtype) -> Stored:
    return Stored(*quantize_weight(weight, dtype))


def store_tied_head(weight: Tensor) -> Stored:
    """For an embedding that is also a model's head. Its columns are centred and equalised.

    A few features of a head's input are huge. They meet columns that are nearly constant, whose
    rounding errors they would otherwise multiply into every logit. The codes are int8 in an fp8
    model too: with three bits of fraction, the head alone costs SmolLM2 over 2% in perplexity.
    """
    dtype = torch.int8
    if weight.is_meta or weight.numel() == 0:
        return store(weight, dtype)
    pieces = weight.detach().split(max(1, _PIECE // weight.shape[1]))
    means = (torch.stack([_finite(x).sum(0) for x in pieces]).sum(0) / len(weight)).float()
    spread = torch.stack([(_finite(x) - means).norm(dim=0) for x in pieces]).norm(dim=0)
    columns = torch.where(spread > 0, spread / spread.max(), 1.0).clamp(min=2.0**-10).float()

    codes = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    rows = len(pieces[0])
    for piece, code, scale in zip(pieces, codes.split(rows), scales.split(rows), strict=True):
        code[:], scale[:] = quantize_weight((piece.float() - means) / columns, dtype)
    return Stored(codes, scales, columns, means)


def _finite(piece: Tensor) -> Tensor:
    return piece.double().nan_to_num(0.0, 0.0, 0.0)
