"""Frozen layers whose kernels widen the codes to floats: fp8, and int8 with unrounded inputs."""

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.state import thread
from mixprec._ops.conv_geometry import ConvGeometry
from mixprec._ops.convolution import CONV
from mixprec._ops.frozen.scheme import Scheme


def linear_input_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    """The unrounded gradient times the real weight. All tensors are contiguous."""
    threads = torch.get_num_threads()
    return _C.widened_linear_gradient(gradient, codes, scales, scheme, dtype, threads)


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
    _C.widened_convolution(
        input,
        CONV.arrange(codes, conv.flatten()),
        scales,
        bias,
        scheme,
        output,
        bool(conv.transposed),
        conv.kernel_options(),
        thread.state.exact,
        torch.get_num_threads(),
    )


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
