"""Frozen layers that multiply in floating point: fp8, and int8 beside unrounded inputs."""

import torch
from torch import Tensor

from mixprec._ops.conv_geometry import ConvGeometry
from mixprec._ops.frozen.scheme import STATIC, UNROUNDED, Scheme
from mixprec._ops.frozen.weights import dequantize_weight


def _rounded(input: Tensor, dtype: torch.dtype, scheme: Scheme, dims: tuple[int, ...]) -> Tensor:
    values = input.float()
    if scheme.activations == UNROUNDED or dtype == torch.int8 or values.numel() == 0:
        return values
    limit = torch.finfo(dtype).max
    scale = values.abs().amax(dims, keepdim=True).clamp(min=1e-30) / limit
    if scheme.activations == STATIC:
        scale = torch.tensor(scheme.input_scale)
    return (values / scale).clamp(-limit, limit).to(dtype).float() * scale


def linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
) -> Tensor:
    """All tensors are contiguous."""
    weight = dequantize_weight(codes, scales, scheme.block_rows, scheme.block_cols)
    with torch.autocast("cpu", enabled=False):
        output = _rounded(input, codes.dtype, scheme, (-1,)) @ weight.t()
    return (output if bias is None else output + bias).to(dtype)


def linear_input_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    """The unrounded gradient times the real weight. All tensors are contiguous."""
    weight = dequantize_weight(codes, scales, scheme.block_rows, scheme.block_cols)
    with torch.autocast("cpu", enabled=False):
        return (gradient.float() @ weight).to(dtype)


def convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    conv: ConvGeometry,
    output: Tensor,
) -> None:
    """Fills ``output``, which is dense in the geometry's memory format, as ``input`` is."""
    images = _rounded(input, codes.dtype, scheme, tuple(range(1, input.dim())))
    weight = dequantize_weight(codes, scales)
    output.copy_(stock_convolution(images, weight, bias if bias is None else bias.float(), conv))


def stock_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvGeometry
) -> Tensor:
    """Torch's own convolution of float32 tensors."""
    extra = []  # what the sizes imply beyond equal padding on both sides
    for axis, kernel in enumerate(weight.shape[2:]):
        sizes = conv.input_size[axis], conv.output_size[axis]
        small, large = sizes if conv.transposed else sizes[::-1]
        reach = (small - 1) * conv.stride[axis] + conv.dilation[axis] * (kernel - 1) + 1
        excess = reach - 2 * conv.padding[axis] - large
        extra.append(-excess if conv.transposed else max(excess, 0))
    if not conv.transposed and any(extra):
        input = torch.nn.functional.pad(input, [s for e in reversed(extra) for s in (0, e)])
        extra = [0] * len(extra)
    steps = conv.stride, conv.padding, conv.dilation
    with torch.autocast("cpu", enabled=False):
        return torch.convolution(
            input, weight, bias, *steps, bool(conv.transposed), extra, conv.groups
        )
