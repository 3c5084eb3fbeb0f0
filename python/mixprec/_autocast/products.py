"""torch's product functions, on our operators.

Each takes the numerics and then torch's own arguments, under torch's names. It returns None to
leave an unusual or invalid call to stock.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._ops import Numerics
from .._ops.attention import FUSED_FROM_SCORES, attend, attend_fused, product_numerics
from .contractions import einsum, tensordot
from .regions import output_dtype

_Result = Tensor | None
_16_BIT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def linear(numerics: Numerics, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _ops.linear(input, weight, bias, numerics, output_dtype(input))


def matmul(numerics: Numerics, input: Tensor, other: Tensor) -> _Result:
    # Rotary embeddings multiply positions so, under an autocast-off block that fp8 does not heed.
    if numerics.precision == "fp8" and input.dim() > 0 and input.shape[-1] == 1:
        return None
    return _ops.matmul(input, other, numerics, output_dtype(input))


def _fit(a: Tensor, b: Tensor, dims: tuple[int, int]) -> bool:
    return (a.dim(), b.dim()) == dims and (dims[0] < 3 or a.shape[0] == b.shape[0])


def _plain(dims: tuple[int, int], numerics: Numerics, *given: Tensor, **named: Tensor) -> _Result:
    a, b = *given, *(named[name] for name in sorted(named, key=lambda name: name != "input"))
    return matmul(numerics, a, b) if _fit(a, b, dims) else None


def _sum(
    dims: tuple[int, int],
    reduces: bool,
    numerics: Numerics,
    *given: Any,
    beta: Any = 1,
    alpha: Any = 1,
    **named: Tensor,
) -> _Result:
    # Sorted, the keywords are in the order of the operands: input, mat1, mat2, and so on.
    names = sorted(named, key=lambda name: (name != "input", name))
    operands = (*given, *(named[name] for name in names))
    if len(operands) != 3 or not _fit(operands[1], operands[2], dims):
        return None
    addend, a, b = operands
    if reduces:
        a, b = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
    if b.dim() == 2 and beta == 1 and alpha == 1 and addend.shape == b.shape[1:]:
        return _ops.linear(a, b.t(), addend, numerics, output_dtype(a))
    result = _ops.matmul(a, b, numerics, torch.float32)
    result = result if alpha == 1 else result * alpha
    addend = addend.expand(result.shape)
    # With beta=0 the addend is not read, but it still gets a gradient.
    addend = addend.nan_to_num(0.0, 0.0, 0.0) if beta == 0 else addend
    return torch.add(result, addend, alpha=beta).to(output_dtype(a))


def _convolution(
    axes: int,
    numerics: Numerics,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **rest: Any,
) -> _Result:
    if weight.dim() != axes + 2:
        return None
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _ops.convolution(input, weight, bias, numerics, output_dtype(input), **options, **rest)


def _transposed_convolution(
    axes: int,
    numerics: Numerics,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> _Result:
    common = (input, weight, bias, stride, padding, dilation, groups)
    return _convolution(axes, numerics, *common, transposed=True, output_padding=output_padding)


def attention(
    numerics: Numerics,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> _Result:
    """As in a converted layer: 16-bit products even in fp8, and a float32 softmax."""
    if min(query.dim(), key.dim(), value.dim()) < (3 if enable_gqa else 2) or query.shape[-1] == 0:
        return None
    if is_causal and attn_mask is not None:
        return None
    heads = [query, key, value]
    if enable_gqa:
        if any(x.shape[-3] == 0 or query.shape[-3] % x.shape[-3] for x in heads):
            return None
        heads[1:] = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in heads[1:]]
    mask = attn_mask
    if mask is not None:
        mask = mask.float() if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    numerics = product_numerics(numerics)
    is_long = query.shape[-2] * key.shape[-2] >= FUSED_FROM_SCORES
    if is_long and dropout_p == 0 and not (mask is not None and mask.requires_grad):
        rounded = [x.to(_16_BIT_DTYPES[numerics.precision]).float() for x in heads]
        return attend_fused(rounded, mask, is_causal, scale).to(output_dtype(query))
    attended, _ = attend(heads, mask, is_causal, dropout_p, False, numerics, scale)
    return attended.to(output_dtype(query))


HANDLERS: dict[str, Callable[..., _Result]] = {
    "linear": linear,
    "matmul": matmul,
    "mm": functools.partial(_plain, (2, 2)),
    "bmm": functools.partial(_plain, (3, 3)),
    "mv": functools.partial(_plain, (2, 1)),
    "dot": functools.partial(_plain, (1, 1)),
    "addmm": functools.partial(_sum, (2, 2), False),
    "baddbmm": functools.partial(_sum, (3, 3), False),
    "addbmm": functools.partial(_sum, (3, 3), True),
    "addmv": functools.partial(_sum, (2, 1), False),
    "einsum": einsum,
    "tensordot": tensordot,
    "scaled_dot_product_attention": attention,
    **{f"conv{n}d": functools.partial(_convolution, n) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": functools.partial(_transposed_convolution, n) for n in (1, 2, 3)},
}
