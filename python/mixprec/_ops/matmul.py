"""``torch.ops.mp.fp8_matmul``, ``bf16_matmul`` and ``fp16_matmul``: batched products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import BF16, FP16, Numerics, fp8_numerics
from mixprec._core.recipes import BlockScaling
from mixprec._ops.autograd import define_recorded, run_with_options
from mixprec._ops.bilinear import (
    Bilinear,
    BilinearCall,
    Geometry,
    Operands,
    Saved,
    Scales,
    float_dtype,
)
from mixprec._ops.checks import check_same_device, check_tensor, prepare_scale
from mixprec._ops.library import define_composite
from mixprec._ops.linear import linear
from mixprec._ops.recycling import recycled


def _batch_of(a: Tensor, b: Tensor) -> torch.Size:
    left, right = a.shape[:-2], b.shape[:-2]
    # broadcast_shapes is slow, but comparing symbolic sizes would make a compiler fix them.
    return left if type(a) is Tensor and left == right else torch.broadcast_shapes(left, right)


def _arranged(tensor: Tensor) -> Tensor:
    """Dense, and in a layout that the kernels read."""
    # Attention's [batch, heads, tokens] views of [batch, tokens, heads] need no copy either.
    dense = tensor.is_contiguous() or tensor.mT.is_contiguous()
    if not dense and tensor.dim() > 2:
        dense = any(view.transpose(-2, -3).is_contiguous() for view in (tensor, tensor.mT))
        dense = dense and 1 in tensor.stride()[-2:]
    return tensor if dense else tensor.contiguous()


def _for_whole_batch(result: Tensor | None, batch: torch.Size) -> Tensor | None:
    """The gradient of an operand that was broadcast is summed, in float32, over the batch."""
    if result is None or result.shape[:-2] == batch:
        return result
    return result.new_empty((*batch, *result.shape[-2:]), dtype=torch.float32)


class _MatmulKernels(Bilinear):
    """``input @ weight``. The geometry is the input's shape."""

    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return tuple(input.shape)

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(_arranged(input), dtype=dtype)

    def new_output(
        self, input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        batch = _batch_of(input, weight)
        return input.new_empty((*batch, input.shape[-2], weight.shape[-1]), dtype=dtype)

    def new_input(
        self, like: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        return like.new_empty(geometry, dtype=dtype)

    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        return weight.new_empty(weight.shape, dtype=dtype)

    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        raise RuntimeError("a batched product has no bias")

    def run_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight = _arranged(operands.input), _arranged(operands.weight)
        output = recycled(self.new_output(input, weight, call.geometry, call.dtype))
        dtype = call.settings.copy_dtype()
        copy = recycled(self.new_copy(input, call.geometry, dtype)) if copies else None
        scaling = operands.input_scale, operands.weight_scale, operands.history, call.settings[:]
        scales = _C.matmul_forward(input, weight, *scaling, output, copy, torch.get_num_threads())
        return output, copy, scales

    def fill_gradients(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
        for_bias: bool,
    ) -> None:
        input, weight, scales, history = saved
        of_input = _for_whole_batch(input_gradient, gradient.shape[:-2])
        of_weight = _for_whole_batch(weight_gradient, gradient.shape[:-2])
        _C.matmul_backward(
            _arranged(gradient),
            input if input is None else _arranged(input),
            _arranged(weight),
            scales,
            history,
            call.settings[:],
            of_input,
            of_weight,
            torch.get_num_threads(),
        )
        for result, whole in (input_gradient, of_input), (weight_gradient, of_weight):
            if result is not None and whole is not None and whole is not result:
                result.copy_(whole.sum_to_size(result.shape))


_MATMUL = _MatmulKernels("matmul")
define_recorded(_MATMUL)


def _check(input: Tensor, other: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor("input", input, dtypes)
    check_tensor("other", other, dtypes)
    check_same_device(input, other=other)
    problem = None
    if input.dim() == 0 or other.dim() == 0:
        problem = "both need at least one dimension"
    elif input.shape[-1] != other.shape[-min(other.dim(), 2)]:
        problem = "their inner sizes differ"
    elif other.dim() > 2:
        pairs = zip(reversed(input.shape[:-2]), reversed(other.shape[:-2]), strict=False)
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            problem = "their batch dimensions do not broadcast"
    if problem is not None:
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} and other of shape {tuple(other.shape)}"
            f" cannot be multiplied: {problem}"
        )


def matmul(
    input: Tensor,
    other: Tensor,
    numerics: Numerics,
    out_dtype: torch.dtype,
    input_scale: Tensor | None = None,
    other_scale: Tensor | None = None,
) -> Tensor:
    """``torch.matmul`` with both operands rounded."""
    _check(input, other, numerics.operand_dtypes)
    if other.dim() <= 2 and not isinstance(numerics.recipe, BlockScaling):
        return linear(input, other.t(), None, numerics, out_dtype, None, input_scale, other_scale)
    left = input.unsqueeze(0) if input.dim() == 1 else input
    right = other.unsqueeze(1) if other.dim() == 1 else other
    call = BilinearCall(_MATMUL, numerics.settings(), (), out_dtype)
    output = run_with_options(Operands(left, right, None, input_scale, other_scale), call)
    output = output.squeeze(-2) if input.dim() == 1 else output
    return output.squeeze(-1) if other.dim() == 1 else output


def _fp8_matmul(
    input: Tensor,
    other: Tensor,
    input_scale: Tensor | None = None,
    other_scale: Tensor | None = None,
    fp8_format: str = "hybrid",
) -> Tensor:
    input_scale = prepare_scale("input_scale", input_scale, input)
    other_scale = prepare_scale("other_scale", other_scale, input)
    numerics = fp8_numerics(fp8_format)
    return matmul(input, other, numerics, float_dtype(input.dtype), input_scale, other_scale)


def _define_16_bit(numerics: Numerics) -> None:
    define_composite(
        f"{numerics.precision}_matmul(Tensor input, Tensor other) -> Tensor",
        lambda input, other: matmul(input, other, numerics, input.dtype),
    )


define_composite(
    "fp8_matmul(Tensor input, Tensor other, Tensor? input_scale=None, Tensor? other_scale=None,"
    ' str fp8_format="hybrid") -> Tensor',
    _fp8_matmul,
)
_define_16_bit(BF16)
_define_16_bit(FP16)
