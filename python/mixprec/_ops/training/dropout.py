"""Dropout with its residual. The backward pass draws the mask again, from the seed alone."""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.training.tensors import dense, new_tensor
from mixprec._ops.training.wrappers import first_order


def draw_seed() -> int:
    """From torch's generator, so `manual_seed` and checkpoints repeat it."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _drop(
    input: Tensor, residual: Tensor | None, drawn: tuple[float, int], dtype: torch.dtype
) -> Tensor:
    result = new_tensor(input.shape, dtype)
    _C.dropout(dense(input), dense(residual), result, *drawn, torch.get_num_threads())
    return result


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, residual: Tensor | None, p: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.drawn, ctx.dtype = (p, draw_seed()), input.dtype
        return _drop(input, residual, ctx.drawn, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for_input, for_residual = ctx.needs_input_grad[:2]
        of_input = _drop(gradient, None, ctx.drawn, ctx.dtype) if for_input else None
        return of_input, gradient if for_residual else None, None, None


def dropout(
    input: Tensor, p: float, residual: Tensor | None = None, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _Dropout.apply(input, residual, p, dtype or input.dtype)
