"""``torch.ops.mp.fp8_conv2d``, ``bf16_conv2d`` and ``fp16_conv2d``, and other convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    Numerics,
    delayed_numerics,
    fp8_numerics,
)
from mixprec._ops.autograd import define_recorded, run, run_with_options
from mixprec._ops.bilinear import (
    Bilinear,
    BilinearCall,
    Geometry,
    Operands,
    Saved,
    Scales,
    float_dtype,
)
from mixprec._ops.capturing import is_captured_for_fusion
from mixprec._ops.checks import check_same_device, check_tensor, prepare_scale
from mixprec._ops.conv_geometry import (
    ConvGeometry,
    Steps,
    conv_geometry,
    conv_options,
    geometry_for_options,
)
from mixprec._ops.history import DELAYED_ARGUMENTS, adds_to_history, check_history
from mixprec._ops.library import define_composite
from mixprec._ops.linear_kernels import as_rows, channel_sums
from mixprec._ops.recycling import recycled
from mixprec._torch.tracing import is_recorded

_CHANNELS_LAST = ConvGeometry._fields.index("channels_last")


def _memory_format(dims: int, geometry: Geometry) -> torch.memory_format:
    if not geometry[_CHANNELS_LAST]:
        return torch.contiguous_format
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def _new(like: Tensor, shape: tuple[int, ...], geometry: Geometry, dtype: torch.dtype) -> Tensor:
    layout = _memory_format(len(shape), geometry)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _input_shape(gradient: Tensor, weight: Tensor, conv: ConvGeometry) -> tuple[int, ...]:
    channels = weight.shape[0] if conv.transposed else weight.shape[1] * conv.groups
    return gradient.shape[0], channels, *conv.input_size


class _ConvKernels(Bilinear):
    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return geometry_for_options(input, weight, options).flatten()

    def arrange(self, tensor: Tensor, geometry: Geometry) -> Tensor:
        return tensor.contiguous(memory_format=_memory_format(tensor.dim(), geometry))

    def new_output(
        self, input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        conv = ConvGeometry.unflatten(geometry)
        channels = weight.shape[1] * conv.groups if conv.transposed else weight.shape[0]
        return _new(input, (input.shape[0], channels, *conv.output_size), geometry, dtype)

    def new_input(
        self, like: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        shape = _input_shape(like, weight, ConvGeometry.unflatten(geometry))
        return _new(like, shape, geometry, dtype)

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        return _new(input, input.shape, geometry, dtype)

    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        return _new(weight, weight.shape, geometry, dtype)

    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        if geometry[_CHANNELS_LAST]:
            return channel_sums(as_rows(gradient.permute(0, *range(2, gradient.dim()), 1)))
        return channel_sums(gradient.reshape(*gradient.shape[:2], math.prod(gradient.shape[2:])))

    def run_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight, bias, input_scale, weight_scale, history = operands
        geometry, conv = call.geometry, ConvGeometry.unflatten(call.geometry)
        output = recycled(self.new_output(input, weight, geometry, call.dtype))
        dtype = call.settings.copy_dtype()
        copy = recycled(self.new_copy(input, geometry, dtype)) if copies else None
        scales = _C.conv_forward(
            self.arrange(input, geometry),
            self.arrange(weight, geometry),
            bias if bias is None else bias.contiguous(),
            input_scale,
            weight_scale,
            history,
            call.settings[:],
            conv.kernel_options(),
            bool(conv.transposed),
            output,
            copy,
            torch.get_num_threads(),
        )
        return output, copy, scales

    def fill_gradients(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
        for_bias: bool,
    ) -> Tensor | None:
        input, weight, scales, history = saved
        geometry, conv = call.geometry, ConvGeometry.unflatten(call.geometry)
        return _C.conv_backward(
            self.arrange(gradient, geometry),
            input if input is None else self.arrange(input, geometry),
            self.arrange(weight, geometry),
            scales,
            history,
            call.settings[:],
            conv.kernel_options(),
            bool(conv.transposed),
            _input_shape(gradient, weight, conv),
            input_gradient,
            weight_gradient,
            for_bias,
            torch.get_num_threads(),
        )


CONV = _ConvKernels("convolution")
define_recorded(CONV)
define_recorded(CONV, delayed=True)


def _check(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor("input", input, dtypes)
    check_tensor("weight", weight, dtypes)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
    check_same_device(input, weight=weight, bias=bias)
    check_images(input, weight.shape)


def check_images(input: Tensor, weight_shape: Sequence[int]) -> None:
    dims = len(weight_shape)
    if dims not in (3, 4, 5):
        raise RuntimeError(f"weight must have 3 to 5 dimensions, got shape {tuple(weight_shape)}")
    if input.dim() not in (dims - 1, dims):
        raise RuntimeError(
            f"input must be {dims - 1}D (unbatched) or {dims}D (batched) for a weight of shape"
            f" {tuple(weight_shape)}, got shape {tuple(input.shape)}"
        )


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    out_dtype: torch.dtype,
    history: Tensor | None = None,
    *,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Steps = 0,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """A convolution over 1 to 3 axes, with both operands rounded."""
    _check(input, weight, bias, numerics.operand_dtypes)
    batched = input.dim() == weight.dim()
    images = input if batched else input.unsqueeze(0)
    arguments = (stride, padding, dilation, groups, transposed, output_padding)
    if is_recorded() or is_captured_for_fusion():
        runner, geometry = run_with_options, conv_options(weight.dim() - 2, *arguments)
    else:
        runner, geometry = run, conv_geometry(images, weight, *arguments).flatten()
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != channels):
        raise RuntimeError(f"bias must have shape ({channels},), got {tuple(bias.shape)}")
    settings = numerics.settings(history is not None and adds_to_history())
    call = BilinearCall(CONV, settings, geometry, out_dtype)
    output = runner(Operands(images, weight, bias, input_scale, weight_scale, history), call)
    return output if batched else output.squeeze(0)


def _conv2d(
    numerics: Numerics,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    *,
    history: Tensor | None = None,
) -> Tensor:
    if weight.dim() != 4:
        raise RuntimeError(f"weight must have 4 dimensions, got shape {tuple(weight.shape)}")
    return convolution(
        input,
        weight,
        bias,
        numerics,
        float_dtype(input.dtype),
        history,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        input_scale=prepare_scale("input_scale", input_scale, input),
        weight_scale=prepare_scale("weight_scale", weight_scale, input),
    )


def _fp8_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    fp8_format: str = "hybrid",
) -> Tensor:
    steps, scales = (stride, padding, dilation, groups), (input_scale, weight_scale)
    return _conv2d(fp8_numerics(fp8_format), input, weight, bias, *steps, *scales)


def _delayed_conv2d(
    input: Tensor,
    *arguments: Any,
    amax_history: Tensor,
    margin: int = 0,
    amax_compute_algo: str = "max",
    fp8_format: str = "hybrid",
) -> Tensor:
    check_history(amax_history)
    check_same_device(input, amax_history=amax_history)
    numerics = delayed_numerics(fp8_format, margin, amax_compute_algo)
    return _conv2d(numerics, input, *arguments, history=amax_history)


def _define(padding: str, overload: str, delayed_overload: str) -> None:
    head = (
        "(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1,"
        f" {padding}, int[2] dilation=1, int groups=1"
    )
    scaling = 'Tensor? input_scale=None, Tensor? weight_scale=None, str fp8_format="hybrid"'
    define_composite(f"fp8_conv2d{overload}{head}, {scaling}) -> Tensor", _fp8_conv2d)
    schema = f"fp8_conv2d{delayed_overload}{head}, {DELAYED_ARGUMENTS}) -> Tensor"
    define_composite(schema, _delayed_conv2d)
    for numerics in (BF16, FP16):
        schema = f"{numerics.precision}_conv2d{overload}{head}) -> Tensor"
        define_composite(schema, functools.partial(_conv2d, numerics))


_define("int[2] padding=0", "", ".delayed")
# As in stock, a second overload takes the padding as a word.
_define('str padding="valid"', ".padding", ".padding_delayed")
