"""LayerNorm and RMSNorm over the last dimension. They keep the normalized rows, not the input."""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.training.tensors import dense, new_tensor
from mixprec._ops.training.wrappers import first_order


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centres: bool,
        kept: torch.dtype,
        dtype: torch.dtype,
    ) -> Tensor:
        width = input.shape[-1]
        normalized = new_tensor((input.numel() // width, width), kept)
        factors, result = (
            new_tensor(normalized.shape[:1], torch.float32),
            new_tensor(input.shape, dtype),
        )
        _C.norm_forward(
            normalized,
            factors,
            dense(weight),
            centres,
            dense(input),
            dense(bias),
            eps,
            result,
            torch.get_num_threads(),
        )
        ctx.save_for_backward(normalized, factors, weight)
        ctx.centres, ctx.dtype = centres, input.dtype
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        normalized, factors, weight = map(dense, ctx.saved_tensors)
        of_input = new_tensor(gradient.shape, ctx.dtype)
        totals = new_tensor((2, gradient.shape[-1]), torch.float32)
        _C.norm_backward(
            normalized,
            factors,
            weight,
            ctx.centres,
            dense(gradient),
            of_input,
            totals,
            torch.get_num_threads(),
        )
        found = zip((of_input, *map(torch.clone, totals)), ctx.needs_input_grad, strict=False)
        return *(x if is_needed else None for x, is_needed in found), None, None, None, None


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centres: bool,
    *,
    kept: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    return _Normalize.apply(input, weight, bias, eps, centres, kept, dtype)
