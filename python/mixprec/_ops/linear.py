"""``torch.ops.mp.fp8_linear``, ``bf16_linear`` and ``fp16_linear``."""

import torch
from torch import Tensor

from mixprec._core.numerics import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    Numerics,
    delayed_numerics,
    fp8_numerics,
)
from mixprec._core.recipes import BlockScaling, Int8Recipe
from mixprec._ops.autograd import define_recorded, run_directly, run_with_options
from mixprec._ops.bilinear import BilinearCall, Operands, float_dtype
from mixprec._ops.block_linear import BlockLinearKernels
from mixprec._ops.checks import (
    broadcasts_to,
    check_same_device,
    check_tensor,
    is_plain,
    prepare_scale,
)
from mixprec._ops.history import DELAYED_ARGUMENTS, adds_to_history, check_history
from mixprec._ops.int8_linear import Int8LinearKernels, int8_products
from mixprec._ops.library import define_composite
from mixprec._ops.linear_kernels import LinearKernels
from mixprec._torch.tensors import NO_HANDLER, are_materialized

_LINEAR = LinearKernels("linear")
_BLOCK_LINEAR = BlockLinearKernels("block_linear")
_INT8_LINEAR = Int8LinearKernels("int8_linear")
define_recorded(_INT8_LINEAR)
define_recorded(_LINEAR)
define_recorded(_LINEAR, delayed=True)
define_recorded(_BLOCK_LINEAR)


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


def _is_usual(weight: Tensor, bias: Tensor | None) -> bool:
    """The kernels take a matrix and a bias for each of its rows. ``F.linear`` takes more."""
    shape = weight.shape
    return len(shape) == 2 and (bias is None or bias.shape == (shape[0],))


def _suit_kernels(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return _is_usual(weight, bias) and are_materialized(input, weight, bias)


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
    settings = numerics.settings(history is not None and adds_to_history())
    call = BilinearCall(_LINEAR, settings, (), out_dtype)
    operands = Operands(input, weight, bias, input_scale, weight_scale, history)
    recipe = numerics.recipe
    has_blocks = isinstance(recipe, (BlockScaling, Int8Recipe))
    if is_plain(input, weight, bias) and not has_blocks:
        try:
            if NO_HANDLER(_suit_kernels, (), (input, weight, bias)):
                return run_directly(operands, call)
        except (RuntimeError, TypeError):
            # The kernel checks its arguments far more quickly, but `_check` explains them better.
            _check(input, weight, bias, numerics.operand_dtypes)
            raise
    dtypes = FLOAT_DTYPES if has_blocks else numerics.operand_dtypes
    _check(input, weight, bias, dtypes)
    if not _is_usual(weight, bias):
        matrix = weight.unsqueeze(0) if weight.dim() == 1 else weight
        scaling = (history, input_scale, weight_scale)
        output = linear(input, matrix, None, numerics, torch.float32, *scaling)
        output = output.squeeze(-1) if weight.dim() == 1 else output
        return (output if bias is None else output + bias).to(out_dtype)
    if isinstance(recipe, BlockScaling):
        options = (recipe.block_size or 0, int(recipe.square_weight_blocks))
        call = BilinearCall(_BLOCK_LINEAR, settings, options, out_dtype)
    elif isinstance(recipe, Int8Recipe):
        call = BilinearCall(_INT8_LINEAR, settings, (int8_products(recipe),), out_dtype)
    else:
        return run_with_options(operands, call)
    output = run_with_options(Operands(input.unsqueeze(0).flatten(0, -2), weight, bias), call)
    return output.view(*input.shape[:-1], weight.shape[0])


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


def _delayed_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    amax_history: Tensor,
    margin: int = 0,
    amax_compute_algo: str = "max",
    fp8_format: str = "hybrid",
) -> Tensor:
    check_history(amax_history)
    check_same_device(input, amax_history=amax_history)
    numerics = delayed_numerics(fp8_format, margin, amax_compute_algo)
    return linear(input, weight, bias, numerics, float_dtype(input.dtype), amax_history)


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
define_composite(
    f"fp8_linear.delayed(Tensor input, Tensor weight, Tensor? bias=None, {DELAYED_ARGUMENTS})"
    " -> Tensor",
    _delayed_linear,
)
_define_16_bit(BF16)
_define_16_bit(FP16)
