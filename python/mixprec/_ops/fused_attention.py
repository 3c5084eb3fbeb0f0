"""Attention that never holds its scores, on heads of [batch, heads, length, features].

Keys and values may have fewer heads. A mask is added, or else true where a key is visible.
"""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import DTYPES
from mixprec._ops.attention import additive, attend
from mixprec._ops.checks import is_plain
from mixprec._ops.library import define_composite, define_gradient, define_kernel
from mixprec._ops.recycling import recycled
from mixprec._torch.dispatcher import FUSED_ATTENTION_BACKWARD
from mixprec._torch.tensors import are_materialized
from mixprec._torch.tracing import in_forward_ad, in_func_transform

# Queries, keys and values are rounded to `format`, and the result to `dtype`.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool causal,"
    " ScalarType format, ScalarType dtype"
)


def is_fusable(dropout: float, *masks: Tensor | None) -> bool:
    """A fused kernel, ours or torch's, has no dropout and no gradient for a mask."""
    return dropout == 0 and not any(mask is not None and mask.requires_grad for mask in masks)


def runs_fused(dropout: float, *masks: Tensor | None) -> bool:
    """Whether `attend_fused` can take the call. It has no rules for torch.func or forward mode."""
    return is_fusable(dropout, *masks) and not (in_func_transform() or in_forward_ad())


def order_of_results(query: Tensor) -> tuple[int, ...]:
    """In memory. It is the query's, as in stock, which lets callers merge the heads with a view."""
    batch, heads, tokens, _ = query.stride()
    return (0, 1, 2, 3) if heads >= tokens else (2, 0, 1, 3) if batch < tokens else (0, 2, 1, 3)


def _new_result(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    sizes = *query.shape[:3], value.shape[3]
    return torch.empty_permuted(sizes, order_of_results(query), dtype=rest[-1], device=query.device)


def _new_results(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """With each query's logsumexp, in the order that stock's backward pass reads."""
    sums = torch.empty_permuted(
        query.shape[:3], (0, 2, 1), dtype=torch.float32, device=query.device
    )
    return _new_result(query, *rest), sums


def _adjacent(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _fill(result: Tensor, logsumexp: Tensor | None, *arguments: Any) -> Tensor:
    query, key, value, mask, scale, causal, format, _ = arguments
    if mask is not None:
        keys = key.shape[2]
        mask = _adjacent(mask.expand(-1, -1, -1, keys)).expand(*query.shape[:3], keys)
    heads = _adjacent(query), _adjacent(key), _adjacent(value)
    options = scale, causal, DTYPES.index(format), torch.get_num_threads()
    _C.attention(*heads, mask, recycled(result), logsumexp, *options)
    return result


def attend_with_logsumexp(*arguments: Any) -> tuple[Tensor, Tensor]:
    result, logsumexp = _new_results(*arguments)
    return _fill(result, logsumexp.unsqueeze(3), *arguments), logsumexp


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.scale, ctx.causal, ctx.format, _ = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], *output)


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    """In float32, on the rounded operands."""
    *heads, mask, result, logsumexp = ctx.saved_tensors
    query, key, value = heads
    group, mask = query.shape[1] // key.shape[1], additive(mask)
    wide = [_adjacent(x.to(ctx.format).float()) for x in heads]
    if group > 1:
        wide[1:] = [x.repeat_interleave(group, 1) for x in wide[1:]]
    # Stock's kernel takes one size of head, and has no gradient itself.
    if torch.is_grad_enabled() or key.shape[3] != value.shape[3]:

        def step_by_step(*heads: Tensor) -> Tensor:
            return attend(list(heads), mask, ctx.causal, 0.0, False, None, ctx.scale)[0]

        found = torch.func.vjp(step_by_step, *wide)[1](gradient.float())
    else:
        operands = gradient.float(), *wide, result.float(), logsumexp
        with torch.autocast("cpu", enabled=False):
            found = getattr(torch.ops.aten, FUSED_ATTENTION_BACKWARD)(
                *operands, 0.0, ctx.causal, attn_mask=mask, scale=ctx.scale
            )
    if group > 1:
        found = found[0], *(x.unflatten(1, (-1, group)).sum(2) for x in found[1:])
    return *(x.to(own.dtype) for x, own in zip(found, heads, strict=True)), *[None] * 5


_forward = define_kernel(
    f"_attention_forward({_ARGUMENTS}) -> (Tensor, Tensor)", attend_with_logsumexp, _new_results
)
define_gradient(_forward, _save, _backward)
_attention = define_composite(
    f"_attention({_ARGUMENTS}) -> Tensor", lambda *given: _forward(*given)[0]
)


def attend_fused(
    heads: list[Tensor],
    mask: Tensor | None,
    causal: bool,
    format: torch.dtype,
    dtype: torch.dtype,
    scale: float | None = None,
) -> Tensor:
    query, key, value = heads
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    arguments = query, key, value, mask, scale, causal, format, dtype
    if (
        is_plain(query, key, value)
        and is_plain(query, query, mask)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in heads))
        and are_materialized(*heads, mask)
    ):
        return _fill(_new_result(*arguments), None, *arguments)
    return _attention(*arguments)
