"""A rotary embedding that pairs each feature with the one half a head further on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._ops.formulas import Function, evaluate
from mixprec._ops.training.tensors import new_tensor
from mixprec._ops.training.wrappers import first_order

_TIMES = Function.MULTIPLY


def _turn(input: Tensor, cos: Tensor, sin: Tensor, result: Tensor, backward: bool) -> Tensor:
    values, cosines, sines, halves = (x.chunk(2, -1) for x in (input, cos, sin, result))
    for own, other in (0, 1), (1, 0):
        sine = other if backward else own
        combine = Function.ADD if sine else Function.SUBTRACT
        evaluate(
            halves[own],
            values[own],
            cosines[own],
            _TIMES,
            values[other],
            sines[sine],
            _TIMES,
            combine,
        )
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, order: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.order, ctx.dtype = order, input.dtype
        return _turn(input, cos, sin, new_tensor(input.shape, dtype, order), False)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        result = new_tensor(gradient.shape, ctx.dtype, ctx.order)
        return _turn(gradient, cos, sin, result, True), None, None, None, None


def rotate(
    input: Tensor, cos: Tensor, sin: Tensor, order: Sequence[int], *, dtype: torch.dtype
) -> Tensor:
    """``cos`` and ``sin`` have a value for each feature, and get no gradient."""
    return _Rotate.apply(input, cos, sin, order, dtype)
