"""BatchNorm on a batch's own statistics, with the residual and the ReLU that follow it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.training.tensors import dense, new_tensor
from mixprec._ops.training.wrappers import first_order, unlisted


class Options(NamedTuple):
    momentum: float
    eps: float
    has_relu: bool
    order: Sequence[int]  # of the dimensions in memory


def _by_channel(tensor: Tensor | None, order: Sequence[int]) -> Any:
    """As [outer, channels, inner], and a view if it is dense in that order."""
    if tensor is None:
        return None
    ordered, at = dense(tensor.permute(*order)), order.index(1)
    return ordered.view(math.prod(ordered.shape[:at]), tensor.shape[1], -1)


def _sums(
    centres: Tensor,
    values: Tensor,
    other: Tensor | None = None,
    gate: Tensor | None = None,
    gated: Tensor | None = None,
) -> Tensor:
    """For each channel, those of `other` and of its product with the centred values.

    `other` is 0 wherever `gate` <= 0, and `gated` gets it so. Its default is the centred values.
    """
    sums = centres.new_empty(2, len(centres))
    _C.sum_batch(values, other, gate, gated, centres, sums, torch.get_num_threads())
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
        result = new_tensor(input.shape, dtype, options.order)
        values, addend, out = (_by_channel(x, options.order) for x in (input, residual, result))
        if (count := values.numel() // values.shape[1]) == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got {input.shape}"
            )
        first = values[0, :, 0].float().contiguous()  # So a constant channel's mean is exact.
        mean = first + _sums(first, values)[0] / count
        squares = _sums(mean, values)[1]
        factor = torch.rsqrt(squares / count + options.eps)
        gain = factor if weight is None else factor * weight
        shift = torch.zeros_like(mean) if bias is None else bias.float()
        vectors = torch.stack([mean, gain, shift, torch.ones_like(mean)])
        threads = torch.get_num_threads()
        _C.scale_batch(values, addend, None, out, vectors, options.has_relu, threads)
        for average, latest in zip(running, (mean, squares / (count - 1)), strict=False):
            # Past the version counter, as in stock, where an earlier call may have kept it.
            average.data.copy_((1 - options.momentum) * average.float() + options.momentum * latest)
        ctx.save_for_backward(input, mean, factor, gain, result if options.has_relu else None)
        ctx.order, ctx.count = options.order, count
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, mean, factor, gain, result = ctx.saved_tensors
        of_input = passed = None
        if ctx.needs_input_grad[0]:
            of_input = new_tensor(input.shape, input.dtype, ctx.order)
        if result is not None and ctx.needs_input_grad[3]:
            passed = new_tensor(input.shape, gradient.dtype, ctx.order)
        values, slopes, gate, gated, out = (
            _by_channel(x, ctx.order) for x in (input, gradient, result, passed, of_input)
        )
        of_bias, along = _sums(mean, values, slopes, gate, gated)
        of_weight = along * factor
        if passed is not None:
            gradient, slopes, gate = passed, gated, None
        if out is not None:
            vectors = torch.stack(
                [mean, of_weight * factor / -ctx.count, of_bias / -ctx.count, gain]
            )
            _C.scale_batch(values, slopes, gate, out, vectors, False, torch.get_num_threads())
        found = of_input, of_weight, of_bias, gradient, None, None, None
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
