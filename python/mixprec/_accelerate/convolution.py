"""Replacements for the kernels of convolutions and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._core.numerics import BF16, FP16, with_thread_exact
from mixprec._core.state import Kernel
from mixprec._ops.bilinear import BilinearCall, Operands, Saved
from mixprec._ops.conv_geometry import ConvGeometry, conv_geometry
from mixprec._ops.convolution import CONV
from mixprec._torch.dispatcher import CONVOLUTION, conv_returns_channels_last


def _call(conv: ConvGeometry, dtype: torch.dtype) -> BilinearCall:
    settings = (FP16 if dtype is torch.float16 else BF16).settings()
    return BilinearCall(CONV, with_thread_exact(settings, backward=True), conv.flatten(), dtype)


def geometry(input: Tensor, weight: Tensor, options: Sequence[Any]) -> ConvGeometry | None:
    """None for a call that stock must run or refuse. ``options`` start at ``stride``."""
    stride, padding, dilation, transposed, output_padding, groups, *_ = options
    if weight.dtype is not input.dtype or weight.dim() != input.dim() or not 3 <= input.dim() <= 5:
        return None
    if input.numel() == 0 or weight.numel() == 0 or (not transposed and any(output_padding)):
        return None
    try:
        conv = conv_geometry(
            input, weight, stride, padding, dilation, groups, transposed, output_padding
        )
    except RuntimeError:
        return None
    if conv.channels_last and input.dim() == 5:
        # Only some of stock's 3-D kernels keep the format, and compiled graphs rely on its choice.
        steps = (stride, padding, dilation, transposed, output_padding, groups)
        return conv._replace(channels_last=int(conv_returns_channels_last(input, weight, steps)))
    return conv


def _output_channels(weight: Tensor, conv: ConvGeometry) -> int:
    return weight.shape[1] * conv.groups if conv.transposed else weight.shape[0]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    conv, dtype = geometry(input, weight, options), input.dtype
    if conv is None:
        return None
    if bias is not None and (bias.dtype, bias.shape) != (dtype, (_output_channels(weight, conv),)):
        return None
    return CONV.run_forward(Operands(input, weight, bias), _call(conv, dtype), False)[0]


def backward(gradient: Tensor, input: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    conv, dtype = geometry(input, weight, options), input.dtype
    if conv is None or gradient.dtype is not dtype:
        return None
    if gradient.shape != (input.shape[0], _output_channels(weight, conv), *conv.output_size):
        return None
    wants_input, wants_weight, wants_bias = options[-1]
    call = _call(conv, dtype)
    of_input, of_weight, of_bias = CONV.run_backward(
        gradient, Saved(input, weight), call, dtype, wants_input, wants_weight, wants_bias
    )
    return of_input, of_weight, None if of_bias is None else of_bias.to(dtype)


KERNELS: dict[str, Kernel] = {CONVOLUTION: forward, "convolution_backward": backward}
