"""Grouped products: each row times the weight of the expert that was chosen for it.

``indices`` is [tokens, k]. The input is [tokens, in], or [tokens, k, in] with a row for each
choice. The result is [tokens, k, out], or with ``sums`` its sum over k. An index equal to the
number of experts chooses none, and gives zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.compiler import is_dynamo_compiling

from mixprec import _C
from mixprec._core.numerics import FLOAT_DTYPES, KernelSettings, Numerics, with_thread_exact
from mixprec._core.recipes import BlockScaling, Int8Recipe
from mixprec._core.state import thread
from mixprec._ops.block_linear import block_variant
from mixprec._ops.checks import check_same_device, check_tensor, is_plain
from mixprec._ops.frozen import Scheme
from mixprec._ops.int8_linear import int8_products
from mixprec._ops.library import define_gradient, define_kernel
from mixprec._ops.linear_kernels import dense
from mixprec._ops.recycling import recycled
from mixprec._torch.tensors import are_materialized
from mixprec._torch.tracing import in_forward_ad, in_func_transform

_OPTIONS = "int[] settings, int[] variant"


def _new_rows(like: Tensor, indices: Tensor, width: int, sums: bool, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*indices.shape[: 2 - sums], width), dtype=dtype)


def for_each_choice(rows: Tensor, indices: Tensor) -> Tensor:
    return (rows if rows.dim() == 3 else rows[:, None]).expand(*indices.shape, rows.shape[-1])


def is_transformed() -> bool:
    """The operators have no rules for torch.func, nor for forward mode."""
    return not is_dynamo_compiling() and (in_func_transform() or in_forward_ad())


def _variant(fields: Sequence[int]) -> tuple[int, bool] | int | None:
    return block_variant(fields) if fields[1:] else fields[0] if fields else None


def _forward_shape(input: Tensor, weight: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    return _new_rows(input, indices, weight.shape[1], *rest[2:])


def _run_forward(input: Tensor, weight: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    result = recycled(_forward_shape(input, weight, indices, *rest))
    options = with_thread_exact(KernelSettings(*rest[0]))[:], _variant(rest[1])
    operands = input.contiguous(), dense(weight), indices.contiguous()
    _C.grouped_forward(*operands, *options, result, get_num_threads())
    return result


def _backward_shapes(_: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, for_input, for_weight = rest  # type: ignore[assignment]
    return (
        input.new_empty(input.shape if for_input else 0),
        torch.empty_like(dense(weight)) if for_weight else weight.new_empty(0),
    )


def _run_backward(gradient: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Any:
    indices, settings, variant, *wanted = rest
    results = tuple(map(recycled, _backward_shapes(gradient, input, weight, *wanted)))
    of_input, of_weight = (
        x if is_wanted else None for x, is_wanted in zip(results, wanted, strict=True)
    )
    operands = gradient.contiguous(), input.contiguous(), dense(weight), indices.contiguous()
    options = with_thread_exact(KernelSettings(*settings), backward=True)[:], _variant(variant)
    _C.grouped_backward(*operands, *options, of_input, of_weight, get_num_threads())
    return results


_forward = define_kernel(
    f"_grouped_linear(Tensor input, Tensor weight, Tensor indices, {_OPTIONS}, bool sums,"
    " ScalarType dtype) -> Tensor",
    _run_forward,
    _forward_shape,
)
_backward = define_kernel(
    "_grouped_linear_backward(Tensor gradient, Tensor input, Tensor weight, Tensor indices,"
    f" {_OPTIONS}, bool for_input, bool for_weight) -> (Tensor, Tensor)",
    _run_backward,
    _backward_shapes,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:5]


def _gradients(ctx: Any, gradient: Tensor) -> Any:
    wanted, (input, weight, indices) = ctx.needs_input_grad[:2], ctx.saved_tensors
    if torch.is_grad_enabled():  # They will be differentiated in turn.
        options = *ctx.options, input.dim() == 2, input.dtype
        slopes, rows = (for_each_choice(x, indices).float() for x in (gradient, input))
        each = (slopes[indices == at].t() @ rows[indices == at] for at in range(len(weight)))
        of_weight = torch.stack(list(each)).to(weight.dtype) if wanted[1] else None
        found = _forward(gradient, weight.mT, indices, *options), of_weight
    else:
        found = _backward(gradient, input, weight, indices, *ctx.options, *wanted)
    return found[0] if wanted[0] else None, found[1] if wanted[1] else None, *[None] * 5


define_gradient(_forward, _save, _gradients)


def _frozen_shape(
    input: Tensor, codes: Tensor, scales: Tensor, indices: Tensor, *rest: Any
) -> Tensor:
    _, experts, shape, backward, sums, dtype = rest
    rows, cols = shape or codes.shape
    return _new_rows(input, indices, cols if backward else rows // experts, sums, dtype)


def _run_frozen(
    input: Tensor, codes: Tensor, scales: Tensor, indices: Tensor, *rest: Any
) -> Tensor:
    result = recycled(_frozen_shape(input, codes, scales, indices, *rest))
    (activations, *block), experts, shape, backward, *_ = rest
    _C.grouped_frozen(
        input.contiguous(),
        codes.contiguous(),
        scales.contiguous(),
        Scheme(activations, 1.0, -1, *block)[:],
        shape,
        experts,
        indices.contiguous(),
        backward,
        result,
        thread.state.exact_in_backward if backward else thread.state.exact,
        get_num_threads(),
    )
    return result


# With `backward` it multiplies by the transposed weights, so it is its own gradient.
_frozen = define_kernel(
    "_grouped_frozen(Tensor input, Tensor codes, Tensor scales, Tensor indices, int[] scheme,"
    " int experts, int[] shape, bool backward, bool sums, ScalarType dtype) -> Tensor",
    _run_frozen,
    _frozen_shape,
)


def _save_frozen(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, codes, scales, indices, *options, backward, _, _ = inputs
    ctx.save_for_backward(codes, scales, indices)
    ctx.options = *options, not backward, input.dim() == 2, input.dtype


define_gradient(
    _frozen,
    _save_frozen,
    lambda ctx, gradient: (_frozen(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 9),
)


def _checked_indices(input: Tensor, weight: Tensor, depth: int, indices: Tensor) -> Tensor:
    check_tensor("input", input, FLOAT_DTYPES)
    check_tensor("indices", indices, (torch.int64, torch.int32))
    check_same_device(input, weight=weight, indices=indices)
    fits = indices.dim() == 2 and input.shape[:-1] in (indices.shape[:1], indices.shape)
    if not fits or input.shape[-1] != depth:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} does not match indices of shape"
            f" {tuple(indices.shape)} and experts with {depth} inputs"
        )
    return indices.long()


def grouped_linear(
    input: Tensor,
    weight: Tensor,
    indices: Tensor,
    numerics: Numerics,
    sums: bool,
    dtype: torch.dtype,
) -> Tensor:
    """``weight`` is [experts, out, in]. In fp8, each expert has current scales of its own."""
    check_tensor("weight", weight, FLOAT_DTYPES)
    indices = _checked_indices(input, weight, weight.shape[2], indices)
    recipe, variant = numerics.recipe, []
    if isinstance(recipe, BlockScaling):
        variant = [recipe.block_size or 0, int(recipe.square_weight_blocks)]
    elif isinstance(recipe, Int8Recipe):
        variant = [int8_products(recipe)]
    return _forward(input, weight, indices, list(numerics.settings()), variant, sums, dtype)


def grouped_frozen(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    indices: Tensor,
    scheme: Scheme,
    experts: int,
    shape: Sequence[int],
    sums: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The rows of the codes are those of all the experts, and ``shape`` is that of packed ones."""
    indices = _checked_indices(input, codes, (shape or codes.shape)[1], indices)
    fields = [scheme.activations, scheme.block_rows, scheme.block_cols]
    trains = input.requires_grad and torch.is_grad_enabled()
    is_direct = not trains and is_plain(input, codes, indices) and are_materialized(input, indices)
    run = _run_frozen if is_direct else _frozen
    return run(input, codes, scales, indices, fields, experts, shape, False, sums, dtype)


def grouped_mm(
    input: Tensor, other: Tensor, offsets: Any, numerics: Numerics, dtype: torch.dtype
) -> Tensor | None:
    """torch's form, with sorted rows that end at ``offsets``. None for its other forms."""
    is_usual = isinstance(offsets, Tensor) and offsets.dtype is torch.int32 and offsets.is_cpu
    if not (is_usual and input.dim() == 2 and other.dim() == 3 and other.numel() > 0):
        return None
    if offsets.shape != other.shape[:1] or input.shape[1] != other.shape[1] or is_transformed():
        return None
    rows = torch.arange(input.shape[0], dtype=torch.int32, device=input.device)
    indices = torch.bucketize(rows, offsets.contiguous(), right=True)
    return grouped_linear(input, other.mT, indices[:, None], numerics, True, dtype)
