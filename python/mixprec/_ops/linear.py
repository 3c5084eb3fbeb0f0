"""``torch.ops.mp.fp8_linear``, ``bf16_linear`` and ``fp16_linear``."""

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.autograd import Call, apply, apply_plain, is_plain, make_traceable
from mixprec._ops.bilinear import Bilinear, Geometry, Scales, float_dtype
from mixprec._ops.checks import check_same_device, check_tensor, prepare_scale
from mixprec._ops.library import define_composite, define_kernel
from mixprec._ops.numerics import BF16, DTYPES, FLOAT_DTYPES, FP16, Numerics, Settings, fp8_numerics


def _is_transposed(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.t().is_contiguous()


def _dense(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() or _is_transposed(weight) else weight.contiguous()


_column_sums = define_kernel(
    "_column_sums(Tensor matrix) -> Tensor",
    lambda matrix: _C.column_sums(matrix.contiguous(), torch.get_num_threads()),
    lambda matrix: matrix.new_empty(matrix.shape[1], dtype=torch.float32),
)


def column_sums(matrix: Tensor) -> Tensor:
    """In float32. Stock's sum is differentiable, but first widens a 16-bit matrix in memory."""
    differentiated = torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0
    if differentiated or matrix.dtype == torch.float32:
        return matrix.sum(0, dtype=torch.float32)
    return _column_sums(matrix)


class _Linear(Bilinear):
    def new_output(
        self, input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        return input.new_empty((*input.shape[:-1], weight.shape[0]), dtype=dtype)

    def new_input(
        self, like: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        return like.new_empty((*like.shape[:-1], weight.shape[1]), dtype=dtype)

    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if _is_transposed(weight):
            return weight.new_empty_strided(weight.shape, (1, weight.shape[0]), dtype=dtype)
        return weight.new_empty(weight.shape, dtype=dtype)

    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        return column_sums(gradient.unsqueeze(0).flatten(0, -2))

    def run_forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        weight_scale: Tensor | None,
        history: Tensor | None,
        settings: Settings,
        geometry: Geometry,
        dtype: torch.dtype,
        copies: bool,
    ) -> tuple[Tensor, Tensor | None, Scales]:
        return _C.linear_forward(
            input.contiguous(),
            _dense(weight),
            bias if bias is None else bias.contiguous(),
            input_scale,
            weight_scale,
            history,
            settings,
            dtype,
            copies,
            torch.get_num_threads(),
        )

    def run_backward(
        self,
        gradient: Tensor,
        input: Tensor | None,
        weight: Tensor,
        scales: Scales | None,
        history: Tensor | None,
        settings: Settings,
        geometry: Geometry,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
    ) -> None:
        _C.linear_backward(
            gradient.contiguous(),
            input if input is None else input.contiguous(),
            _dense(weight),
            scales,
            history,
            settings,
            input_gradient,
            weight_gradient,
            torch.get_num_threads(),
        )


_LINEAR = make_traceable(_Linear("linear"))


def _check(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor("input", input, dtypes)
    check_tensor("weight", weight, dtypes)
    check_same_device(input, weight=weight, bias=bias)
    if weight.dim() not in (1, 2):
        raise RuntimeError(f"weight must have 1 or 2 dimensions, got shape {tuple(weight.shape)}")
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} and weight of shape {tuple(weight.shape)}"
            " cannot be multiplied: their last dimensions must be equal"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
        shape = (*input.shape[:-1], *weight.shape[:-1])
        pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
        if bias.dim() > len(shape) or any(own != 1 and own != full for own, full in pairs):
            raise RuntimeError(
                f"bias of shape {tuple(bias.shape)} does not broadcast to the output's {shape}"
            )


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    out_dtype: torch.dtype,
    history: Tensor | None = None,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """``input @ weight.T + bias`` with both operands rounded."""
    call = Call(_LINEAR, numerics.settings(torch.is_grad_enabled()), (), out_dtype)
    operands = (input, weight, bias, input_scale, weight_scale, history)
    if is_plain(input, weight, bias):
        try:
            return apply_plain(operands, call)
        except (RuntimeError, TypeError):
            pass  # The kernels refused before doing anything. The checks explain, or adapt.
    _check(input, weight, bias, DTYPES if numerics.precision == "fp8" else FLOAT_DTYPES)
    if weight.dim() == 1 or (bias is not None and bias.shape != weight.shape[:1]):
        matrix = weight.unsqueeze(0) if weight.dim() == 1 else weight
        scaling = (history, input_scale, weight_scale)
        output = linear(input, matrix, None, numerics, torch.float32, *scaling)
        output = output.squeeze(-1) if weight.dim() == 1 else output
        return (output if bias is None else output + bias).to(out_dtype)
    return apply(operands, call)


def _fp8_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    fp8_format: str = "hybrid",
) -> Tensor:
    return linear(
        input,
        weight,
        bias,
        fp8_numerics(fp8_format),
        float_dtype(input.dtype),
        input_scale=prepare_scale("input_scale", input_scale, input),
        weight_scale=prepare_scale("weight_scale", weight_scale, input),
    )


def _define_16_bit(numerics: Numerics) -> None:
    def function(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(input, weight, bias, numerics, input.dtype)

    name = f"{numerics.precision}_linear"
    define_composite(f"{name}(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", function)


define_composite(
    "fp8_linear(Tensor input, Tensor weight, Tensor? bias=None, Tensor? input_scale=None,"
    ' Tensor? weight_scale=None, str fp8_format="hybrid") -> Tensor',
    _fp8_linear,
)
_define_16_bit(BF16)
_define_16_bit(FP16)
