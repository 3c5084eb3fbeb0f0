"""Replacements for the kernels of stock's fused attention."""

from typing import Any

import torch
from torch import Tensor

from mixprec._core.state import Kernel
from mixprec._ops.checks import broadcasts_to
from mixprec._ops.fused_attention import run_attention, unexpanded
from mixprec._torch.dispatcher import FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    dtype, mask = query.dtype, attn_mask
    if any(x.dtype is not dtype or x.dim() != 4 or x.numel() == 0 for x in (query, key, value)):
        return None
    batch, heads, queries, features = query.shape
    if dropout_p or key.shape != value.shape or key.shape[::3] != (batch, features):
        return None
    if mask is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask
        fits = mask.dim() == 4 and broadcasts_to(mask.shape, (batch, heads, queries, key.shape[2]))
        if not fits or mask.dtype not in (dtype, torch.float32):
            return None
    if heads % key.shape[1]:
        return None
    # In the order that stock's backward pass reads.
    logsumexp = query.new_empty((batch, queries, heads), dtype=torch.float32).transpose(1, 2)
    arguments = query, key, value, mask, scale, is_causal, dtype, dtype
    return run_attention(*arguments, logsumexp=logsumexp.unsqueeze(3)), logsumexp


def attention_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...] | None:
    """In stock's float32 kernel."""
    # The gradient, query, key, value and output are 16-bit. The logsumexp after them is not.
    tensors, dtype = arguments[:5], arguments[0].dtype
    if any(tensor.dtype is not dtype for tensor in tensors):
        return None
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype is dtype:
        options["attn_mask"] = unexpanded(mask).float().expand(mask.shape)
    upcast = [tensor.float() for tensor in tensors]
    found = getattr(torch.ops.aten, FUSED_ATTENTION_BACKWARD).default(
        *upcast, *arguments[5:], **options
    )
    return tuple(x.to(dtype) for x in found)


KERNELS: dict[str, Kernel] = {
    FUSED_ATTENTION: attention,
    FUSED_ATTENTION_BACKWARD: attention_backward,
}
