"""The operators of frozen layers. Gradients pass straight through the rounding of the input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd import forward_ad

from mixprec._C import int8_linear
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._ops.autograd import is_plain, is_recorded
from mixprec._ops.checks import check_same_device, check_tensor
from mixprec._ops.conv_geometry import ConvGeometry, Steps, conv_options, geometry_for_options
from mixprec._ops.convolution import CONV, check_images
from mixprec._ops.frozen import integer, widened
from mixprec._ops.frozen.scheme import UNROUNDED, Scheme
from mixprec._ops.frozen.weights import WEIGHT_DTYPES, dequantize_weight
from mixprec._ops.library import define_composite, define_kernel

# A call is (input, codes, scales, bias, the scheme's fields, options, output dtype). `options` are
# a convolution's, and empty for a Linear.
_ARGUMENTS = (
    "(Tensor input, Tensor codes, Tensor scales, Tensor? bias, int activations, float input_scale,"
    " int zero_point, int block_rows, int block_cols, int[] options, ScalarType dtype) -> Tensor"
)


def multiplies_integers(codes: Tensor, scheme: Scheme, transposed: bool, groups: int) -> bool:
    """Transposed convolutions and block scales have no int8 kernel, and depthwise convolutions too
    short a sum to repay the rounding."""
    depthwise = groups > 1 and codes.shape[1] == 1
    return (
        codes.dtype == torch.int8
        and scheme.activations != UNROUNDED
        and not (transposed or depthwise or scheme.block_rows)
        and codes.numel() > 0
    )


def _run(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    options: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    rest = codes.contiguous(), scales.contiguous(), bias if bias is None else bias.contiguous()
    if not options:
        route = integer if multiplies_integers(codes, scheme, False, 1) else widened
        return route.linear(input.contiguous(), *rest, scheme, dtype)
    conv = geometry_for_options(input, codes, options)
    geometry = conv.flatten()
    output = CONV.new_output(input, codes, geometry, dtype)
    is_integer = multiplies_integers(codes, scheme, bool(conv.transposed), conv.groups)
    route = integer if is_integer else widened
    route.convolution(CONV.arrange(input, geometry), *rest, scheme, conv, output)
    return output


def _unfilled(input: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    options, dtype = rest[-2:]
    if not options:
        return input.new_empty((*input.shape[:-1], codes.shape[0]), dtype=dtype)
    return CONV.new_output(input, codes, CONV.geometry(input, codes, options), dtype)


def _run_call(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    return _run(input, codes, scales, bias, Scheme(*rest[:-2]), rest[-2], rest[-1])


_forward = define_kernel("_frozen_forward" + _ARGUMENTS, _run_call, _unfilled)

_linear_input_gradient = define_kernel(
    "_frozen_linear_gradient(Tensor gradient, Tensor codes, Tensor scales, int block_rows,"
    " int block_cols, ScalarType dtype) -> Tensor",
    lambda gradient, codes, scales, rows, cols, dtype: widened.linear_input_gradient(
        gradient.contiguous(),
        codes.contiguous(),
        scales.contiguous(),
        Scheme(UNROUNDED, block_rows=rows, block_cols=cols),
        dtype,
    ),
    lambda gradient, codes, scales, rows, cols, dtype: gradient.new_empty(
        (*gradient.shape[:-1], codes.shape[1]), dtype=dtype
    ),
)


def _window(images: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        images = images.narrow(2 + axis, start, size)
    return images


def _conv_input_gradient(gradient: Tensor, weight: Tensor, conv: ConvGeometry) -> Tensor:
    if conv.transposed:
        mirrored = conv._replace(
            transposed=0, input_size=conv.output_size, output_size=conv.input_size
        )
        full = widened.stock_convolution(gradient, weight, None, mirrored)
        return _window(full, [0] * len(conv.input_size), conv.input_size)
    # With no padding, and room for the positions that a stride leaves unread.
    padded = [
        max(before + size, (out - 1) * step + gap * (kernel - 1) + 1)
        for size, out, step, before, gap, kernel in zip(*conv[3:], weight.shape[2:], strict=True)
    ]
    mirrored = conv._replace(
        transposed=1, input_size=conv.output_size, output_size=padded, padding=[0] * len(padded)
    )
    full = widened.stock_convolution(gradient, weight, None, mirrored)
    return _window(full, conv.padding, conv.input_size)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        input: Tensor,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        scheme: Scheme,
        options: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        return _forward(input, codes, scales, bias, *scheme, options, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, codes, scales, bias, ctx.scheme, options, _ = inputs
        ctx.save_for_backward(codes, scales)
        ctx.input_dtype = input.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.conv = geometry_for_options(input, codes, options) if options else None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        block = ctx.scheme.block_rows, ctx.scheme.block_cols
        input_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            if ctx.conv is not None:
                weight = dequantize_weight(codes, scales)
                input_gradient = _conv_input_gradient(gradient.float(), weight, ctx.conv)
            elif torch.is_grad_enabled():  # The gradient itself will be differentiated.
                input_gradient = gradient.float() @ dequantize_weight(codes, scales, *block)
            else:
                arguments = gradient, codes, scales, *block, ctx.input_dtype
                input_gradient = _linear_input_gradient(*arguments)
            input_gradient = input_gradient.to(ctx.input_dtype)
        if ctx.needs_input_grad[3]:
            channels = gradient.movedim(-1 if ctx.conv is None else 1, 0).unsqueeze(-1)
            others = list(range(1, channels.dim()))  # Batched gradients cannot be flattened.
            bias_gradient = channels.sum(others, dtype=torch.float32).to(ctx.bias_dtype)
        return input_gradient, None, None, bias_gradient, None, None, None


def _needs_gradient(input: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        input.requires_grad or (bias is not None and bias.requires_grad)
    )


def _dispatch(*call: Any) -> Tensor:
    # Forward mode has no rule here. The Function says so, where the kernel would drop a tangent.
    if _needs_gradient(call[0], call[3]) or forward_ad._current_level >= 0:
        return _StraightThrough.apply(*call[:4], Scheme(*call[4:9]), tuple(call[9]), call[10])
    return _forward(*call)


# What torch.export and torch.jit.trace record, since neither keeps an autograd.Function.
_recorded = define_composite("_frozen" + _ARGUMENTS, _dispatch)


def _call(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    options: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    if is_plain(input, codes, bias) and input.is_cpu and not _needs_gradient(input, bias):
        return _run(input.resolve_neg(), codes, scales, bias, scheme, options, dtype)
    operator = _recorded if is_recorded() else _dispatch
    return operator(input, codes, scales, bias, *scheme, options, dtype)


def _check(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    check_tensor("input", input, FLOAT_DTYPES)
    check_tensor("weight", codes, WEIGHT_DTYPES)
    check_tensor("weight_scale", scales, (torch.float32,))
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
    check_same_device(input, weight=codes, weight_scale=scales, bias=bias)


def frozen_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
) -> Tensor:
    """``codes`` is [out, in], and ``scales`` [out] or one for each block."""
    # Decoding makes hundreds of these calls for a token, so each Python frame counts.
    if is_plain(input, codes, bias) and not (is_grad_enabled() and _needs_gradient(input, bias)):
        try:
            if codes.dtype is torch.int8 and scheme.activations and not scheme.block_rows:
                return int8_linear(input, codes, scales, bias, scheme, dtype, get_num_threads())
            return widened.linear(input, codes, scales, bias, scheme, dtype)
        except (RuntimeError, TypeError):
            pass  # The kernels take only the usual arguments. What follows mends or explains.
    _check(input, codes, scales, bias)
    if codes.dim() != 2 or input.dim() == 0 or input.shape[-1] != codes.shape[1]:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} does not match the weight of shape"
            f" {tuple(codes.shape)}"
        )
    return _call(input, codes, scales, bias, scheme, (), dtype)


def frozen_convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
    *,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Steps = 0,
) -> Tensor:
    """``scales`` has one value for each index of the weight's dimension 0."""
    _check(input, codes, scales, bias)
    check_images(input, codes)
    options = conv_options(
        codes.dim() - 2, stride, padding, dilation, groups, transposed, output_padding
    )
    if input.dim() == codes.dim():
        return _call(input, codes, scales, bias, scheme, options, dtype)
    return _call(input.unsqueeze(0), codes, scales, bias, scheme, options, dtype).squeeze(0)
