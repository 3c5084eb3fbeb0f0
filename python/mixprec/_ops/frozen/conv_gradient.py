"""The input's gradient of a frozen convolution, by stock's differentiable operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec._ops.conv_geometry import ConvGeometry


def _stock_convolution(input: Tensor, weight: Tensor, conv: ConvGeometry) -> Tensor:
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
            input, weight, None, *steps, bool(conv.transposed), extra, conv.groups
        )


def _window(images: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        images = images.narrow(2 + axis, start, size)
    return images


def conv_input_gradient(gradient: Tensor, weight: Tensor, conv: ConvGeometry) -> Tensor:
    if conv.transposed:
        mirrored = conv._replace(
            transposed=0, input_size=conv.output_size, output_size=conv.input_size
        )
        full = _stock_convolution(gradient, weight, mirrored)
        return _window(full, [0] * len(conv.input_size), conv.input_size)
    # It runs without padding, and is made large enough for the positions that a stride skips.
    axes = conv.input_size, conv.output_size, conv.stride, conv.padding, conv.dilation
    padded = [
        max(before + size, (out - 1) * step + gap * (kernel - 1) + 1)
        for size, out, step, before, gap, kernel in zip(*axes, weight.shape[2:], strict=True)
    ]
    mirrored = conv._replace(
        transposed=1, input_size=conv.output_size, output_size=padded, padding=[0] * len(padded)
    )
    full = _stock_convolution(gradient, weight, mirrored)
    return _window(full, conv.padding, conv.input_size)
