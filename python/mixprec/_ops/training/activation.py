"""An activation, alone or as a gate. The backward pass computes it again from its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._ops.formulas import Function, evaluate
from mixprec._ops.training.tensors import keep, new_tensor
from mixprec._ops.training.wrappers import first_order

_TIMES = Function.MULTIPLY


def _restored(kept: Tensor, scale: float) -> tuple[Any, ...]:
    return (kept,) if scale == 1.0 else (kept, scale, _TIMES)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        other: Tensor | None,
        function: Function,
        order: Sequence[int],
        kept: torch.dtype,
        dtype: torch.dtype,
    ) -> Tensor:
        operands = [x for x in (input, other) if x is not None]
        if any(ctx.needs_input_grad):
            tensors, ctx.scales = zip(*(keep(x, kept) for x in operands), strict=True)
            ctx.save_for_backward(*tensors)
            ctx.function, ctx.order, ctx.dtypes = function, order, [x.dtype for x in operands]
        gate = () if other is None else (other, _TIMES)
        return evaluate(new_tensor(input.shape, dtype, order), input, function, *gate)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, *others = map(_restored, ctx.saved_tensors, ctx.scales)
        gate = (*others[0], _TIMES) if others else ()
        factors = (Function[f"{ctx.function.name}_SLOPE"], *gate), (ctx.function,)
        found = [
            evaluate(
                new_tensor(gradient.shape, ctx.dtypes[at], ctx.order),
                *input,
                *factor,
                gradient,
                _TIMES,
            )
            if ctx.needs_input_grad[at]
            else None
            for at, factor in enumerate(factors)
        ]
        return *found, None, None, None, None


def activate(
    input: Tensor,
    other: Tensor | None,
    function: Function,
    order: Sequence[int],
    *,
    kept: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """``function(input) * other``. The two have the same shape."""
    return _Activate.apply(input, other, function, order, kept, dtype)
