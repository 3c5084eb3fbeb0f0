"""softmax(Q K^T) V step by step, in float32, on heads of [batch, heads, length, features]."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mixprec._core.numerics import BF16, Numerics
from mixprec._ops.capturing import is_captured_for_fusion
from mixprec._ops.matmul import matmul


def product_numerics(numerics: Numerics) -> Numerics:
    return BF16 if numerics.precision in ("fp8", "int8") else numerics


def additive(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    return mask.float() if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)


def attend(
    heads: list[Tensor],
    mask: Tensor | None,
    causal: bool,
    dropout: float,
    need_weights: bool,
    numerics: Numerics | None,
    scale: float | None = None,
    drop: Callable[[Tensor, float], Tensor] = F.dropout,
) -> tuple[Tensor, Tensor | None]:
    """The attended values and the weights. Without numerics, the products are stock's.

    As in stock, a fully masked query gives NaN with ``need_weights`` and zeros without.
    """
    query, key, value = heads
    if dropout > 0 and numerics is not None and not need_weights and is_captured_for_fusion():
        return F.scaled_dot_product_attention(
            query, key, value, None if causal else mask, dropout, causal, scale=scale
        ), None
    visible = None
    if causal:
        mask = query.new_full(
            (query.shape[-2], key.shape[-2]), -math.inf, dtype=torch.float32
        ).triu(1)
    elif mask is not None and not need_weights:
        visible = (mask != -math.inf).any(-1, keepdim=True)
        mask = torch.where(visible, mask, 0.0)
    if scale is None and query.dtype is torch.float32:
        scores = _product(query * query.shape[-1] ** -0.5, key.transpose(-2, -1), numerics)
    else:  # The heads may be in 16 bits already, and scaling one would round it again.
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = _product(query, key.transpose(-2, -1), numerics) * scale
    weights = (scores if mask is None else scores + mask).softmax(-1)
    if dropout > 0:
        weights = drop(weights, dropout)
    attended = _product(weights, value, numerics)
    return (attended if visible is None else attended * visible), weights


def _product(left: Tensor, right: Tensor, numerics: Numerics | None) -> Tensor:
    if numerics is not None:
        return matmul(left, right, numerics, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return left.float() @ right.float()
