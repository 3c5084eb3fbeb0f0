"""BatchNorm on a batch's own statistics, with the residual and the ReLU that follow it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.formulas import Function, evaluate
from mixprec._ops.training.tensors import dense, new_tensor
from mixprec._ops.training.wrappers import first_order, unlisted

_PLUS, _MINUS, _TIMES = Function.ADD, Function.SUBTRACT, Function.MULTIPLY


class Options(NamedTuple):
    momentum: float
    eps: float
    has_relu: bool
    order: Sequence[int]  # of the dimensions in memory


def _by_channel(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """As [outer, channels, inner], and a view if it is dense in that order."""
    ordered, at = dense(tensor.permute(*order)), order.index(1)
    return ordered.view(math.prod(ordered.shape[:at]), tensor.shape[1], -1)


def _sums(values: Tensor) -> Tensor:
    return _C.channel_sums(values, torch.get_num_threads())[:, None]


def _centred_sums(
    values: Tensor, mean: Tensor, factors: Tensor | None = None, squares: bool = False
) -> Tensor:
    sums = torch.empty_like(mean)
    _C.centred_sums(values, mean, factors, squares, sums, torch.get_num_threads())
    return sums


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: tuple[Tensor, ...],
        options: Options,
        dtype: torch.dtype,
    ) -> Tensor:
        values = _by_channel(input, options.order)
        if (count := values.numel() // values.shape[1]) == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got {input.shape}"
            )
        first = values[0, :, :1].float().contiguous()  # So a constant channel's mean is exact.
        mean = first + _centred_sums(values, first) / count
        squares = _centred_sums(values, mean, squares=True)
        factor = torch.rsqrt(squares / count + options.eps)
        gain = factor if weight is None else factor * weight[:, None]
        result = new_tensor(input.shape, dtype, options.order)
        evaluate(
            _by_channel(result, options.order),
            *(values, mean, _MINUS, gain, _TIMES),
            *(() if bias is None else (bias[:, None], _PLUS)),
            *(() if residual is None else (_by_channel(residual, options.order), _PLUS)),
            *((0.0, Function.MAXIMUM) if options.has_relu else ()),
        )
        for average, latest in zip(running, (mean, squares / (count - 1)), strict=False):
            # Past the version counter, as in stock, where an earlier call may have kept it.
            average.data.copy_(
                (1 - options.momentum) * average.float() + options.momentum * latest[:, 0]
            )
        ctx.save_for_backward(input, mean, factor, gain, result if options.has_relu else None)
        ctx.order, ctx.count = options.order, count
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, mean, factor, gain, result = ctx.saved_tensors
        if result is not None:
            passed = new_tensor(input.shape, gradient.dtype, ctx.order)
            gradient = torch.ops.aten.threshold_backward(gradient, result, 0, grad_input=passed)
        values, slopes = _by_channel(input, ctx.order), _by_channel(gradient, ctx.order)
        of_bias, of_weight = _sums(slopes), _centred_sums(values, mean, slopes) * factor
        of_input = None
        if ctx.needs_input_grad[0]:
            of_input = new_tensor(input.shape, input.dtype, ctx.order)
            evaluate(
                _by_channel(of_input, ctx.order),
                *(slopes, values, mean, _MINUS, of_weight * factor / ctx.count, _TIMES, _MINUS),
                *(of_bias / ctx.count, _MINUS, gain, _TIMES),
            )
        found = of_input, of_weight[:, 0], of_bias[:, 0], gradient, None, None, None
        return tuple(
            x if is_needed else None
            for x, is_needed in zip(found, ctx.needs_input_grad, strict=True)
        )


@unlisted
def normalize_batch(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: tuple[Tensor, ...],
    options: tuple[Any, ...],
    *,
    dtype: torch.dtype,
) -> Tensor:
    """``running`` is empty, or the mean and the variance to update."""
    return _BatchNorm.apply(input, weight, bias, residual, running, Options(*options), dtype)
