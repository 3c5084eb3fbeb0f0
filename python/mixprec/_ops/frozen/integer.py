"""Frozen layers that multiply int8 by int8."""

import torch
from torch import Tensor

from mixprec._ops.conv_geometry import ConvGeometry
from mixprec._ops.frozen import widened
from mixprec._ops.frozen.scheme import GROUPED, SIGNED, STATIC, Scheme


def _rounded(input: Tensor, scheme: Scheme, dims: tuple[int, ...]) -> Tensor:
    values = input.float()
    if values.numel() == 0:
        return values
    if scheme.activations == STATIC:
        low = -128 if scheme.zero_point == SIGNED else -scheme.zero_point
        return (values / scheme.input_scale).round().clamp(low, low + 255) * scheme.input_scale
    if dims != (-1,):
        scale = values.abs().amax(dims, keepdim=True).clamp(min=1e-30) / 127
        return (values / scale).round() * scale
    depth = values.shape[-1]
    size = 32 if scheme.activations == GROUPED else depth + depth % 2
    groups = torch.nn.functional.pad(values, (0, -depth % size)).unflatten(-1, (-1, size))
    pairs = groups.unflatten(-1, (-1, 2)).sum(-1).abs().amax(-1, keepdim=True)
    scale = torch.maximum(pairs, groups.abs().amax(-1, keepdim=True)).clamp(min=1e-30) / 127
    return ((groups / scale).round() * scale).flatten(-2)[..., :depth]


def linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
) -> Tensor:
    return widened.linear(_rounded(input, scheme, (-1,)), codes, scales, bias, scheme, dtype)


def convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    conv: ConvGeometry,
    output: Tensor,
) -> None:
    images = _rounded(input, scheme, tuple(range(1, input.dim())))
    widened.convolution(images, codes, scales, bias, scheme, conv, output)
