"""The operators of frozen layers. Gradients pass straight through the rounding of the input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from mixprec import _C
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._core.state import thread
from mixprec._ops.capturing import is_captured_for_fusion
from mixprec._ops.checks import check_same_device, check_tensor, is_plain
from mixprec._ops.conv_geometry import Steps, conv_options, geometry_for_options
from mixprec._ops.convolution import CONV, check_images
from mixprec._ops.frozen.conv_gradient import conv_input_gradient
from mixprec._ops.frozen.int4 import decode as decode_int4
from mixprec._ops.frozen.integer import is_int4, multiplies_integers
from mixprec._ops.frozen.packing import plain_codes, stand_in
from mixprec._ops.frozen.scheme import UNROUNDED, Scheme
from mixprec._ops.frozen.weights import WEIGHT_DTYPES, dequantize_weight
from mixprec._ops.library import define_composite, define_kernel
from mixprec._ops.recycling import recycled
from mixprec._torch.tensors import are_materialized
from mixprec._torch.tracing import in_forward_ad, is_recorded

_ARGUMENTS = (
    "Tensor input, Tensor codes, Tensor scales, Tensor? bias, int activations, float input_scale,"
    " int zero_point, int block_rows, int block_cols, int[] options, ScalarType dtype"
)


class FrozenCall(NamedTuple):
    input: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    scheme: Scheme
    options: Sequence[int]  # a convolution's, and empty for a Linear
    dtype: torch.dtype  # of the output
    shape: Sequence[int]  # the plain one of packed codes, and otherwise empty


def _unflatten(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, *rest: Any
) -> FrozenCall:
    count = len(Scheme._fields)
    options, dtype, *shape = rest[count:]
    scheme = Scheme(*rest[:count])
    return FrozenCall(input, codes, scales, bias, scheme, tuple(options), dtype, tuple(*shape))


def _define(name: str, define: Any, *functions: Any) -> Callable[[FrozenCall], tuple[Any, Any]]:
    """Gives a call's operator and its arguments: one for plain codes, or one for packed ones."""
    taking_fields = [lambda *fields, f=f: f(_unflatten(*fields)) for f in functions]
    plain = define(f"_frozen{name}({_ARGUMENTS}) -> Tensor", *taking_fields)
    packed = define(f"_frozen_packed{name}({_ARGUMENTS}, int[] shape) -> Tensor", *taking_fields)

    def choose(call: FrozenCall) -> tuple[Any, Any]:
        input, codes, scales, bias, scheme, options, dtype, shape = call
        fields = input, codes, scales, bias, *scheme, options, dtype
        return (packed, (*fields, shape)) if shape else (plain, fields)

    return choose


def _run_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
    shape: Sequence[int],
    checked: _C.CheckedWeight | None = None,
) -> Tensor:
    # It is tied to a layer that rounds its input.
    if shape and scheme.activations == UNROUNDED and not scheme.block_rows:
        codes, shape, checked = plain_codes(codes, shape), (), None
    return _C.frozen_linear(
        input.contiguous(),
        codes.contiguous(),
        scales.contiguous(),
        bias if bias is None else bias.contiguous(),
        scheme[:],  # The extension reads a plain tuple more quickly than a named one.
        shape,
        checked,
        dtype,
        thread.state.exact,
        get_num_threads(),
    )


def with_channels_last(codes: Tensor) -> Tensor:
    return codes.movedim(1, -1).contiguous().movedim(-1, 1)


def run_frozen(call: FrozenCall) -> Tensor:
    input, codes, scales, bias, scheme, options, dtype, shape = call
    if not options:
        return _run_linear(input, codes, scales, bias, scheme, dtype, shape)
    weight = stand_in(codes, shape)
    conv = geometry_for_options(input, weight, options)
    geometry = conv.flatten()
    is_integer = multiplies_integers(weight, scheme, bool(conv.transposed), conv.groups)
    if not (is_integer and shape and len(codes) == conv.groups):
        codes, shape = plain_codes(codes, shape), ()
        codes = with_channels_last(codes) if is_integer else CONV.arrange(codes, geometry)
    output = recycled(CONV.new_output(input, weight, geometry, dtype))
    _C.frozen_convolution(
        CONV.arrange(input, geometry),
        codes.contiguous() if shape else codes,
        scales.contiguous(),
        bias if bias is None else bias.contiguous(),
        scheme[:],
        shape,
        is_integer,
        output,
        bool(conv.transposed),
        conv.kernel_options(),
        thread.state.exact,
        get_num_threads(),
    )
    return output


def unfilled_result(call: FrozenCall) -> Tensor:
    input, weight = call.input, stand_in(call.codes, call.shape)
    if not call.options:
        _check_linear(call)
        return input.new_empty((*input.shape[:-1], weight.shape[0]), dtype=call.dtype)
    return CONV.new_output(input, weight, CONV.geometry(input, weight, call.options), call.dtype)


frozen_operator = _define("_forward", define_kernel, run_frozen, unfilled_result)


def _forward(call: FrozenCall) -> Tensor:
    operator, fields = frozen_operator(call)
    return operator(*fields)


def _run_input_gradient(
    gradient: Tensor,
    codes: Tensor,
    scales: Tensor,
    block_rows: int,
    block_cols: int,
    dtype: torch.dtype,
    shape: Sequence[int] = (),
    rotates: bool = False,
) -> Tensor:
    return _C.frozen_linear_gradient(
        gradient.contiguous(),
        codes.contiguous(),
        scales.contiguous(),
        (block_rows, block_cols),
        shape,
        rotates and not thread.state.exact_in_backward,
        dtype,
        get_num_threads(),
    )


def _unfilled_gradient(gradient: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    _scales, _rows, _cols, dtype, *packed = rest
    shape = (packed and packed[0]) or codes.shape
    return gradient.new_empty((*gradient.shape[:-1], shape[1]), dtype=dtype)


def _define_input_gradient(name: str, more: str = "") -> Any:
    return define_kernel(
        f"{name}(Tensor gradient, Tensor codes, Tensor scales, int block_rows,"
        f" int block_cols, ScalarType dtype{more}) -> Tensor",
        _run_input_gradient,
        _unfilled_gradient,
    )


_define_input_gradient("_frozen_linear_gradient")  # Graphs of version 1 may call it.
_input_gradient = _define_input_gradient("_frozen_input_gradient", ", int[] shape, bool rotates")


def _linear_input_gradient(ctx: Any, gradient: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    scheme, shape = ctx.scheme, ctx.shape
    block, has_4_bits = (scheme.block_rows, scheme.block_cols), is_int4(scheme, shape)
    if is_grad_enabled():  # The gradient itself will be differentiated.
        if has_4_bits:
            return gradient.float() @ decode_int4(codes, scales, shape, scheme.block_cols)
        return gradient.float() @ dequantize_weight(plain_codes(codes, shape), scales, *block)
    is_integer = (
        scheme.activations != UNROUNDED if has_4_bits else multiplies_integers(codes, scheme)
    )
    rotates = is_integer and not ctx.exact
    return _input_gradient(gradient, codes, scales, *block, ctx.input_dtype, shape, rotates)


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
        shape: Sequence[int],
    ) -> Tensor:
        return _forward(FrozenCall(input, codes, scales, bias, scheme, options, dtype, shape))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, codes, scales, bias, ctx.scheme, options, _, ctx.shape = inputs
        ctx.save_for_backward(codes, scales)
        ctx.input_dtype, ctx.exact = input.dtype, thread.state.exact
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.conv = None
        if options:
            ctx.conv = geometry_for_options(input, stand_in(codes, ctx.shape), options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        input_gradient = bias_gradient = None
        for_input, _, _, for_bias, *_ = ctx.needs_input_grad
        if for_input:
            if ctx.conv is None:
                input_gradient = _linear_input_gradient(ctx, gradient, codes, scales)
            else:
                weight = dequantize_weight(plain_codes(codes, ctx.shape), scales)
                input_gradient = conv_input_gradient(gradient.float(), weight, ctx.conv)
            input_gradient = input_gradient.to(ctx.input_dtype)
        if for_bias:
            channels = gradient.movedim(-1 if ctx.conv is None else 1, 0).unsqueeze(-1)
            others = list(range(1, channels.dim()))  # Batched gradients cannot be flattened.
            bias_gradient = channels.sum(others, dtype=torch.float32).to(ctx.bias_dtype)
        return input_gradient, None, None, bias_gradient, None, None, None, None


# Function.apply is slow: for torch.func, it binds each call to the signature of `forward`.
_apply_plain = super(torch.autograd.Function, _StraightThrough).apply


def _needs_gradient(input: Tensor, bias: Tensor | None) -> bool:
    return is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))


def _dispatch(call: FrozenCall) -> Tensor:
    # Forward mode has no rule here. The Function says so, where the kernel would drop a tangent.
    if _needs_gradient(call.input, call.bias) or in_forward_ad():
        return _StraightThrough.apply(*call)
    return _forward(call)


# What torch.export and torch.jit.trace record, since neither keeps an autograd.Function.
_recorded_operator = _define("", define_composite, _dispatch)


def _call(call: FrozenCall) -> Tensor:
    if not is_plain(call.input, call.codes, call.bias):
        is_fused = is_captured_for_fusion() and _needs_gradient(call.input, call.bias)
        if not (is_recorded() or is_fused):
            return _dispatch(call)
        operator, fields = _recorded_operator(call)
        return operator(*fields)
    if _needs_gradient(call.input, call.bias):
        return _apply_plain(*call)
    return run_frozen(call) if are_materialized(call.input, call.bias) else _dispatch(call)


def _check(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, has_4_bits: bool = False
) -> None:
    check_tensor("input", input, FLOAT_DTYPES)
    check_tensor("weight", codes, WEIGHT_DTYPES)
    check_tensor("weight_scale", scales, FLOAT_DTYPES if has_4_bits else (torch.float32,))
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
    check_same_device(input, weight=codes, weight_scale=scales, bias=bias)


def _check_linear(call: FrozenCall) -> None:
    input, shape = call.input, call.shape or call.codes.shape
    _check(input, call.codes, call.scales, call.bias, is_int4(call.scheme, call.shape))
    if len(shape) != 2 or input.dim() == 0 or input.shape[-1] != shape[1]:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} does not match the weight of shape {tuple(shape)}"
        )


def frozen_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
    shape: Sequence[int] = (),
    checked: _C.CheckedWeight | None = None,
) -> Tensor:
    """``codes`` is [out, in] or packed, and ``scales`` [out] or one for each block."""
    # Decoding makes hundreds of these calls for a token, so each Python frame counts.
    trains = is_grad_enabled() and _needs_gradient(input, bias)
    if trains or not is_plain(input, codes, bias) or input.is_neg():
        call = FrozenCall(input, codes, scales, bias, scheme, (), dtype, shape)
        if not is_dynamo_compiling():  # Tracing the checks is slow, so `unfilled_result` runs them.
            _check_linear(call)
        return _call(call)
    try:
        return _run_linear(input, codes, scales, bias, scheme, dtype, shape, checked)
    except (RuntimeError, TypeError):
        # The kernel checks its arguments far more quickly, but this explains them better.
        call = FrozenCall(input, codes, scales, bias, scheme, (), dtype, shape)
        _check_linear(call)
        if are_materialized(input, bias):  # Asking first would slow a small layer.
            raise
    return _dispatch(call)


def frozen_convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    dtype: torch.dtype,
    shape: Sequence[int] = (),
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
    sizes = shape or codes.shape
    check_images(input, sizes)
    options = conv_options(
        len(sizes) - 2, stride, padding, dilation, groups, transposed, output_padding
    )
    batched = input.dim() == len(sizes)
    images = input if batched else input.unsqueeze(0)
    output = _call(FrozenCall(images, codes, scales, bias, scheme, options, dtype, shape))
    return output if batched else output.squeeze(0)
