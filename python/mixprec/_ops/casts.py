"""``torch.ops.mp.encode``, ``decode`` and ``amax``."""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import DTYPES, FLOAT_DTYPES
from mixprec._ops.checks import check_dtype, check_tensor, prepare_scale
from mixprec._ops.library import define_composite, define_kernel


def _cast_shapes(
    input: Tensor, dtype: torch.dtype, scale: Tensor | None, encodes: bool
) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape, dtype=dtype), input.new_empty((), dtype=torch.float32)


def _cast_kernel(
    input: Tensor, dtype: torch.dtype, scale: Tensor | None, encodes: bool
) -> tuple[Tensor, Tensor]:
    output, amax = _cast_shapes(input, dtype, scale, encodes)
    amax.fill_(_C.cast(input.contiguous(), output, scale, encodes, torch.get_num_threads()))
    return output, amax


_cast = define_kernel(
    "_cast(Tensor input, ScalarType dtype, Tensor? scale, bool encodes) -> (Tensor, Tensor)",
    _cast_kernel,
    _cast_shapes,
)


def _amax_shapes(input: Tensor) -> Tensor:
    return input.new_empty((), dtype=torch.float32)


def _amax_kernel(input: Tensor) -> Tensor:
    return _amax_shapes(input).fill_(_C.amax(input.contiguous(), torch.get_num_threads()))


_amax = define_kernel("_amax(Tensor input) -> Tensor", _amax_kernel, _amax_shapes)


class _Cast(torch.autograd.Function):
    """The gradient passes straight through the rounding."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, dtype: torch.dtype, scale: Tensor | None, encodes: bool) -> Any:
        return _cast(input, dtype, scale, encodes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, _, scale, ctx.encodes = inputs
        ctx.dtype = input.dtype
        ctx.save_for_backward(scale)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
        (scale,) = ctx.saved_tensors
        if scale is not None:
            gradient = gradient.float() / scale if ctx.encodes else gradient.float() * scale
        return gradient.to(ctx.dtype), None, None, None


def encode(input: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """``input / scale`` rounded to ``dtype``, and the input's largest finite magnitude."""
    check_tensor("input", input, FLOAT_DTYPES)
    check_dtype("dtype", dtype, DTYPES[1:])
    return _Cast.apply(input, dtype, prepare_scale("scale", scale, input), True)


def decode(stored: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """``stored * scale`` as ``dtype``."""
    check_tensor("stored", stored, DTYPES[1:])
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    return _Cast.apply(stored, dtype, prepare_scale("scale", scale, stored), False)[0]


def amax(input: Tensor) -> Tensor:
    """The largest finite magnitude, or 0."""
    check_tensor("input", input, DTYPES)
    return _amax(input.detach())


define_composite(
    "encode(Tensor input, ScalarType dtype, Tensor? scale=None) -> (Tensor, Tensor)", encode
)
define_composite("decode(Tensor stored, ScalarType dtype, Tensor? scale=None) -> Tensor", decode)
define_composite("amax(Tensor input) -> Tensor", amax)
