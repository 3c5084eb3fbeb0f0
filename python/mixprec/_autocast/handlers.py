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

from mixprec import _ops
from mixprec._autocast.attention import attention
from mixprec._autocast.casts import output_dtype
from mixprec._autocast.contractions import einsum, tensordot
from mixprec._core.numerics import Numerics
from mixprec._ops.mm_family import MM_FAMILY, Signature, decode

_Result = Tensor | None

# The keywords that the handlers know. torch also takes NumPy's, such as x1, which go to stock.
KEYWORDS = frozenset(
    (
        *("input", "other", "mat", "mat1", "mat2", "batch1", "batch2", "vec", "tensor", "dims"),
        *("alpha", "beta", "weight", "bias", "stride", "padding", "output_padding", "dilation"),
        *("groups", "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"),
        *("enable_gqa", "offs", "out_dtype"),
    )
)


def _is_outer(numerics: Numerics, terms: int, with_vector: bool = False) -> bool:
    """Whether each sum has one term, and stock would round less than we do.

    Rotary embeddings multiply positions so, under an autocast-off block that fp8 does not heed.
    torch.autocast rounds the outer products of matrices, but no product with a vector.
    """
    return (numerics.precision == "fp8" or with_vector) and terms == 1


def linear(
    numerics: Numerics, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> _Result:
    shape = weight.shape
    if len(shape) not in (1, 2) or _is_outer(numerics, shape[-1]):
        return None
    # Stock takes other shapes of bias or not, depending on the input's strides, so it must decide.
    if bias is not None and (len(shape) == 1 or (bias.dim() > 1 and input.dim() != 2)):
        return None
    return _ops.linear(input, weight, bias, numerics, output_dtype(input))


def matmul(numerics: Numerics, input: Tensor, other: Tensor) -> _Result:
    if not isinstance(input, Tensor) or input.dim() == 0 or _is_outer(numerics, input.shape[-1]):
        return None
    return _ops.matmul(input, other, numerics, output_dtype(input))


def _mm_family(
    signature: Signature,
    numerics: Numerics,
    *given: Any,
    beta: Any = 1,
    alpha: Any = 1,
    **named: Tensor,
) -> _Result:
    if named:  # Sorted, the keywords are in the order of the operands: input, mat1, mat2 and so on.
        given = (*given, *[named[x] for x in sorted(named, key=lambda x: (x != "input", x))])
    terms = decode(signature, given)
    if terms is None:
        return None
    addend, a, b, shape, is_bias = terms
    if _is_outer(numerics, a.shape[-1], with_vector=b.dim() == 1):
        return None
    if addend is None:
        return _ops.matmul(a, b, numerics, output_dtype(a))
    if alpha == 0 or a.numel() == 0:  # Stock then may not read the factors.
        return None
    if b.dim() == 2 and beta == 1 and alpha == 1 and is_bias:
        return _ops.linear(a, b.t(), addend, numerics, output_dtype(a))
    result = _ops.matmul(a, b, numerics, torch.float32)
    result = result if alpha == 1 else result * alpha
    addend = addend.expand(shape)
    # With beta=0 the addend is not read, but it still gets a gradient.
    addend = addend.nan_to_num(0.0, 0.0, 0.0) if beta == 0 else addend
    return torch.add(result, addend, alpha=beta * 1.0).to(output_dtype(a))


def _grouped_mm(
    numerics: Numerics,
    input: Tensor,
    mat2: Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: None = None,
) -> _Result:
    """torch.autocast leaves this one's dtype alone."""
    if bias is not None or input.dtype is not mat2.dtype:
        return None
    return _ops.grouped_mm(input, mat2, offs, numerics, input.dtype)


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
    if weight.dim() != axes + 2 or input.numel() == 0 or weight.numel() == 0:
        return None
    # What each output sums over. A transposed weight has its input channels first.
    summed = weight.shape[0] // max(groups, 1) if rest else weight.shape[1]
    if numerics.precision == "fp8" and _is_outer(numerics, summed * math.prod(weight.shape[2:])):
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


HANDLERS: dict[str, Callable[..., _Result]] = {
    "linear": linear,
    "matmul": matmul,
    **{name: functools.partial(_mm_family, each) for name, each in MM_FAMILY.items()},
    "grouped_mm": _grouped_mm,
    "einsum": einsum,
    "tensordot": tensordot,
    "scaled_dot_product_attention": attention,
    **{f"conv{n}d": functools.partial(_convolution, n) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": functools.partial(_transposed_convolution, n) for n in (1, 2, 3)},
}
