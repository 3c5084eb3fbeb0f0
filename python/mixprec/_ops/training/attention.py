"""Attention with dropout. It keeps only its operands and a seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._ops.fused_attention import run_attention, run_backward, step_by_step, unexpanded
from mixprec._ops.training.dropout import draw_seed
from mixprec._ops.training.tensors import new_tensor
from mixprec._ops.training.wrappers import first_order


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
    ) -> Tensor:
        p, scale, causal, format, order, dtype = rest
        ctx.options, ctx.drawn = (scale, causal, format), (p, draw_seed()) if p else None
        ctx.save_for_backward(query, key, value, None if mask is None else unexpanded(mask))
        into = new_tensor((*query.shape[:3], value.shape[3]), dtype, order)
        return run_attention(query, key, value, mask, scale, causal, format, into, drawn=ctx.drawn)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        found = run_backward(
            gradient.resolve_neg(), *ctx.saved_tensors, *ctx.options, drawn=ctx.drawn
        )
        return *found, *[None] * 7


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    options: tuple[float | None, bool, torch.dtype],
    order: Sequence[int],
    *,
    dtype: torch.dtype,
    copies_mask: bool = False,
) -> Tensor:
    """``options`` are the scale, whether it is causal, and the format of the products."""
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask = unexpanded(mask).clone() if copies_mask else mask
    if mask is None or not (mask.requires_grad and torch.is_grad_enabled()):
        return _Attention.apply(query, key, value, mask, p, *options, order, dtype)
    # The kernel has no gradient for a mask. This drops the same weights as it would.
    attended = step_by_step(query, key, value, mask, *options, p=p)
    return new_tensor(attended.shape, dtype, order).copy_(attended)
