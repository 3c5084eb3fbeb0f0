"""``torch.ops.mp.fp8_linear``, ``bf16_linear`` and ``fp16_linear``."""

import torch
from torch import Tensor

from mixprec._core.numerics import BF16, FLOAT_DTYPES, FP16, Numerics, fp8_numerics
from mixprec._core.recipes import BlockScaling
from mixprec._ops.autograd import (
    apply,
    apply_plain,
    is_plain,
    is_recorded,
    make_traceable,
    record,
    run_with_options,
)
from mixprec._ops.bilinear import Call, float_dtype
from mixprec._ops.block_linear import BlockLinearKernels
from mixprec._ops.checks import broadcasts_to, check_same_device, check_tensor, prepare_scale
from mixprec._ops.library import define_composite
from mixprec._ops.linear_kernels import LinearKernels

_LINEAR = make_traceable(LinearKernels("linear"))
_BLOCK_LINEAR = make_traceable(BlockLinearKernels("block_linear"))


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
        if not broadcasts_to(bias.shape, shape):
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
    recipe = numerics.recipe
    if is_plain(input, weight, bias) and not isinstance(recipe, BlockScaling):
        try:
            return apply_plain(operands, call)
        except (RuntimeError, TypeError):
            pass  # The kernels refused before doing anything. The checks explain, or adapt.
    _check(
        input,
        weight,
        bias,
        FLOAT_DTYPES if isinstance(recipe, BlockScaling) else numerics.operand_dtypes,
    )
    if weight.dim() == 1 or (bias is not None and bias.shape != weight.shape[:1]):
        matrix = weight.unsqueeze(0) if weight.dim() == 1 else weight
        scaling = (history, input_scale, weight_scale)
        output = linear(input, matrix, None, numerics, torch.float32, *scaling)
        output = output.squeeze(-1) if weight.dim() == 1 else output
        return (output if bias is None else output + bias).to(out_dtype)
    if isinstance(recipe, BlockScaling):
        rows = input.unsqueeze(0).flatten(0, -2)
        options = (recipe.block_size or 0, int(recipe.square_weight_blocks))
        call = Call(_BLOCK_LINEAR, call.settings, options, out_dtype)
        output = run_with_options((rows, weight, bias, None, None, None), call)
        return output.view(*input.shape[:-1], weight.shape[0])
    return record(operands, call) if is_recorded() else apply(operands, call)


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
