"""Attention that never holds its scores, on heads of [batch, heads, length, features].

Keys and values may have fewer heads. A mask is added, or else true where a key is visible.
"""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import BF16, DTYPES, FLOAT_DTYPES, FP16
from mixprec._core.state import thread
from mixprec._ops.attention import additive, attend
from mixprec._ops.checks import check_dtype, check_same_device, is_plain
from mixprec._ops.library import define_composite, define_gradient, define_kernel
from mixprec._ops.recycling import recycled
from mixprec._ops.training.dropout import dropout
from mixprec._torch.tensors import are_materialized
from mixprec._torch.tracing import in_forward_ad, in_func_transform

# Queries, keys and values are rounded to `format`.
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool causal,"
    " ScalarType format"
)
_NUMERICS = {torch.float32: None, torch.bfloat16: BF16, torch.float16: FP16}


def new_result(query: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """In the query's order, as in stock, which lets callers merge the heads with a view."""
    if query.shape[3] == value.shape[3] and query.stride(3) == 1:
        result = torch.empty_like(query, dtype=dtype)
        if result.stride(3) == 1:
            return result
    return query.new_empty((*query.shape[:3], value.shape[3]), dtype=dtype)


def _adjacent(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _for_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
    if mask is not None:
        keys = key.shape[2]
        mask = _adjacent(mask.expand(-1, -1, -1, keys)).expand(*query.shape[:3], keys)
    return _adjacent(query), _adjacent(key), _adjacent(value), mask


def run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    format: torch.dtype,
    result: Tensor | torch.dtype,
    *,
    logsumexp: Tensor | None = None,
    drawn: tuple[float, int] | None = None,
) -> Tensor:
    """``result`` is written, or is a new one's dtype. ``drawn`` is dropout's p and seed."""
    if not isinstance(result, Tensor):
        result = recycled(new_result(query, value, result))
    options = scale, causal, DTYPES.index(format), drawn, logsumexp, torch.get_num_threads()
    arguments: Any = *_for_kernel(query, key, value, mask), result, *options
    _C.attention(*arguments)
    return result


def _new_gradients(gradient: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(new_result(x, x, x.dtype) for x in operands[:3])


def run_backward(
    gradient: Tensor, *operands: Any, drawn: tuple[float, int] | None = None
) -> tuple[Tensor, ...]:
    scale, causal, format = operands[4:]
    found = tuple(map(recycled, _new_gradients(gradient, *operands)))
    options = (
        scale,
        causal,
        DTYPES.index(format),
        drawn,
        found,
        thread.state.exact_in_backward,
        torch.get_num_threads(),
    )
    arguments: Any = *_for_kernel(*operands[:4]), _adjacent(gradient), *options
    _C.attention_backward(*arguments)
    return found


def step_by_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any, p: float = 0.0
) -> Tensor:
    """In float32, with every kind of derivative."""
    scale, causal, format = options
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    return attend(
        [query, key, value], additive(mask), causal, p, False, _NUMERICS[format], scale, dropout
    )[0]


_forward = define_kernel(
    f"_attention_forward({_OPERANDS}, ScalarType dtype) -> Tensor",
    run_attention,
    lambda query, key, value, *rest: new_result(query, value, rest[-1]),
)
_backward = define_kernel(
    f"_attention_backward(Tensor gradient, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    run_backward,
    _new_gradients,
)


def unexpanded(mask: Tensor) -> Tensor:
    """With each stored value once."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *heads, mask = inputs[:4]
    ctx.options = inputs[4:7]
    # The caller may change its own mask, or have made it in inference mode.
    ctx.save_for_backward(*heads, None if mask is None else unexpanded(mask).clone())


def _gradients_by_step(gradient: Tensor, heads: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, since one tensor may be all three.
        own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in heads]
        result = step_by_step(own[0], own[1], own[2], *rest)
    return torch.autograd.grad(result, own, gradient.float(), create_graph=is_differentiated)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *heads, mask = ctx.saved_tensors
    if torch.is_grad_enabled() or gradient.numel() == 0 or heads[1].numel() == 0:
        found = _gradients_by_step(gradient, heads, mask, *ctx.options)
    elif in_forward_ad() and torch.autograd.forward_ad.unpack_dual(gradient).tangent is not None:
        raise NotImplementedError("attention's backward pass has no forward-mode derivative")
    else:
        found = _backward(gradient, *heads, mask, *ctx.options)
    return *found, *[None] * 5


define_gradient(_forward, _save, _differentiate)


def _dispatch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    """A recorded program chooses here, in each call."""
    scale, causal, format, dtype = rest
    check_same_device(query, key=key, value=value, mask=mask)
    check_dtype("format", format, FLOAT_DTYPES)
    if mask is not None:
        check_dtype("the mask's dtype", mask.dtype, (torch.bool, *FLOAT_DTYPES))
        if causal:
            raise ValueError("attention takes a mask or is causal, but not both")
    # The kernel has no rules for these.
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if not (learns_mask or in_func_transform() or in_forward_ad()):
        return _forward(query, key, value, mask, *rest)
    attended = step_by_step(query, key, value, mask, scale, causal, format)
    strides = new_result(query, value, dtype).stride()
    order = sorted(range(3), key=lambda dim: -strides[dim])
    moved = attended.permute(*order, 3).to(dtype).contiguous()
    return moved.permute(*(order.index(dim) for dim in range(3)), 3)


_attention = define_composite(f"_attention({_OPERANDS}, ScalarType dtype) -> Tensor", _dispatch)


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
        and not (
            torch.is_grad_enabled()
            and any(x is not None and x.requires_grad for x in arguments[:4])
        )
        and are_materialized(*heads, mask)
    ):
        return run_attention(*arguments)
    return _attention(*arguments)
