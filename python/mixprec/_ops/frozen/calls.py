"""The operators of frozen layers. Gradients pass straight through the rounding of the input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from mixprec._C import int8_linear, widened_linear
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._core.state import thread
from mixprec._ops.checks import check_same_device, check_tensor, is_plain
from mixprec._ops.conv_geometry import ConvGeometry, Steps, conv_options, geometry_for_options
from mixprec._ops.convolution import CONV, check_images
from mixprec._ops.frozen import integer, widened
from mixprec._ops.frozen.integer import multiplies_integers
from mixprec._ops.frozen.scheme import UNROUNDED, Scheme
from mixprec._ops.frozen.weights import WEIGHT_DTYPES, dequantize_weight
from mixprec._ops.library import define_composite, define_kernel
from mixprec._torch.tensors import are_materialized
from mixprec._torch.tracing import in_forward_ad, is_recorded

_ARGUMENTS = (
    "(Tensor input, Tensor codes, Tensor scales, Tensor? bias, int activations, float input_scale,"
    " int zero_point, int block_rows, int block_cols, int[] options, ScalarType dtype) -> Tensor"
)


class _FrozenCall(NamedTuple):
    input: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    scheme: Scheme
    options: Sequence[int]  # a convolution's, and empty for a Linear
    dtype: torch.dtype  # of the output

    def flatten(self) -> tuple[Any, ...]:
        """As the operators take it, with the scheme's fields one by one."""
        *tensors, scheme, options, dtype = self
        return *tensors, *scheme, options, dtype


def _unflatten(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, *rest: Any
) -> _FrozenCall:
    *scheme, options, dtype = rest
    return _FrozenCall(input, codes, scales, bias, Scheme(*scheme), tuple(options), dtype)


def _run_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
) -> Tensor:
    input, codes, scales = input.contiguous(), codes.contiguous(), scales.contiguous()
    bias = bias if bias is None else bias.contiguous()
    # The extension reads a plain tuple more quickly than a named one.
    fields, threads = scheme[:], get_num_threads()
    if multiplies_integers(codes, scheme):
        return int8_linear(input, codes, scales, bias, fields, dtype, threads)
    return widened_linear(input, codes, scales, bias, fields, dtype, thread.state.exact, threads)


def _run(call: _FrozenCall) -> Tensor:
    input, codes, scales, bias, scheme, options, dtype = call
    if not options:
        return _run_linear(input, codes, scales, bias, scheme, dtype)
    rest = codes.contiguous(), scales.contiguous(), bias if bias is None else bias.contiguous()
    conv = geometry_for_options(input, codes, options)
    geometry = conv.flatten()
    output = CONV.new_output(input, codes, geometry, dtype)
    is_integer = multiplies_integers(codes, scheme, bool(conv.transposed), conv.groups)
    route = integer if is_integer else widened
    route.convolution(CONV.arrange(input, geometry), *rest, scheme, conv, output)
    return output


def _unfilled(call: _FrozenCall) -> Tensor:
    input, codes = call.input, call.codes
    if not call.options:
        return input.new_empty((*input.shape[:-1], codes.shape[0]), dtype=call.dtype)
    return CONV.new_output(input, codes, CONV.geometry(input, codes, call.options), call.dtype)


_forward = define_kernel(
    "_frozen_forward" + _ARGUMENTS,
    lambda *arguments: _run(_unflatten(*arguments)),
    lambda *arguments: _unfilled(_unflatten(*arguments)),
)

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
    # It runs without padding, and is made large enough for the positions that a stride skips.
    axes = conv.input_size, conv.output_size, conv.stride, conv.padding, conv.dilation
    padded = [
        max(before + size, (out - 1) * step + gap * (kernel - 1) + 1)
        for size, out, step, before, gap, kernel in zip(*axes, weight.shape[2:], strict=True)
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
        for_input, _, _, for_bias, *_ = ctx.needs_input_grad
        if for_input:
            if ctx.conv is not None:
                weight = dequantize_weight(codes, scales)
                input_gradient = _conv_input_gradient(gradient.float(), weight, ctx.conv)
            elif is_grad_enabled():  # The gradient itself will be differentiated.
                input_gradient = gradient.float() @ dequantize_weight(codes, scales, *block)
            else:
                arguments = gradient, codes, scales, *block, ctx.input_dtype
                input_gradient = _linear_input_gradient(*arguments)
            input_gradient = input_gradient.to(ctx.input_dtype)
        if for_bias:
            channels = gradient.movedim(-1 if ctx.conv is None else 1, 0).unsqueeze(-1)
            others = list(range(1, channels.dim()))  # Batched gradients cannot be flattened.
            bias_gradient = channels.sum(others, dtype=torch.float32).to(ctx.bias_dtype)
        return input_gradient, None, None, bias_gradient, None, None, None


# Function.apply is slow: for torch.func, it binds each call to the signature of `forward`.
_apply_plain = super(torch.autograd.Function, _StraightThrough).apply


def _needs_gradient(input: Tensor, bias: Tensor | None) -> bool:
    return is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))


def _dispatch(call: _FrozenCall) -> Tensor:
    # Forward mode has no rule here. The Function says so, where the kernel would drop a tangent.
    if _needs_gradient(call.input, call.bias) or in_forward_ad():
        return _StraightThrough.apply(*call)
    return _forward(*call.flatten())


# What torch.export and torch.jit.trace record, since neither keeps an autograd.Function.
_recorded = define_composite(
    "_frozen" + _ARGUMENTS, lambda *arguments: _dispatch(_unflatten(*arguments))
)


def _call(call: _FrozenCall) -> Tensor:
    if not is_plain(call.input, call.codes, call.bias):
        return _recorded(*call.flatten()) if is_recorded() else _dispatch(call)
    if _needs_gradient(call.input, call.bias):
        return _apply_plain(*call)
    return _run(call) if are_materialized(call.input, call.bias) else _dispatch(call)


def _check(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    check_tensor("input", input, FLOAT_DTYPES)
    check_tensor("weight", codes, WEIGHT_DTYPES)
    check_tensor("weight_scale", scales, (torch.float32,))
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
    check_same_device(input, weight=codes, weight_scale=scales, bias=bias)


def _check_linear(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    _check(input, codes, scales, bias)
    if codes.dim() != 2 or input.dim() == 0 or input.shape[-1] != codes.shape[1]:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} does not match the weight of shape"
            f" {tuple(codes.shape)}"
        )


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
    trains = is_grad_enabled() and _needs_gradient(input, bias)
    if trains or not is_plain(input, codes, bias) or input.is_neg():
        _check_linear(input, codes, scales, bias)
        return _call(_FrozenCall(input, codes, scales, bias, scheme, (), dtype))
    try:
        return _run_linear(input, codes, scales, bias, scheme, dtype)
    except (RuntimeError, TypeError):
        # The kernel checks its arguments far more quickly, but this explains them better.
        _check_linear(input, codes, scales, bias)
        if are_materialized(input, bias):  # Asking first would slow a small layer.
            raise
    return _dispatch(_FrozenCall(input, codes, scales, bias, scheme, (), dtype))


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
    batched = input.dim() == codes.dim()
    images = input if batched else input.unsqueeze(0)
    output = _call(_FrozenCall(images, codes, scales, bias, scheme, options, dtype))
    return output if batched else output.squeeze(0)
