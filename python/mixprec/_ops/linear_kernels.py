"""The shapes and kernels of a Linear layer. Only its subclasses have a geometry."""

import math

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.bilinear import Bilinear, BilinearCall, Geometry, Operands, Saved, Scales
from mixprec._ops.library import define_kernel
from mixprec._torch.tracing import in_forward_ad


def is_transposed(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.t().is_contiguous()


def dense(weight: Tensor) -> Tensor:
    """Contiguous, or so with its last two dimensions swapped. The kernels read both."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    # Batched gradients have no rule for `flatten`, and an empty tensor cannot infer a -1.
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


_column_sums = define_kernel(
    "_column_sums(Tensor matrix) -> Tensor",
    lambda matrix: _C.channel_sums(matrix.contiguous(), torch.get_num_threads()),
    lambda matrix: matrix.new_empty(matrix.shape[1], dtype=torch.float32),
)


def channel_sums(values: Tensor) -> Tensor:
    """Over all but dimension 1 of two or three, in float32, as a direct backward pass sums them."""
    if torch.is_grad_enabled() or in_forward_ad():  # Only stock's sum is differentiable.
        return values.sum((0, *range(2, values.dim())), dtype=torch.float32)
    return _column_sums(values)


class LinearKernels(Bilinear):
    def variant(self, geometry: Geometry) -> tuple[int, bool] | int | None:
        """What tells the extension of a subclass's way to round."""
        return None

    def new_output(
        self, input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        return input.new_empty((*input.shape[:-1], weight.shape[0]), dtype=dtype)

    def new_input(
        self, like: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        return like.new_empty((*like.shape[:-1], weight.shape[1]), dtype=dtype)

    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if is_transposed(weight):
            return weight.new_empty_strided(weight.shape, (1, weight.shape[0]), dtype=dtype)
        return weight.new_empty(weight.shape, dtype=dtype)

    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        return channel_sums(as_rows(gradient))

    def run_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight, bias, input_scale, weight_scale, history = operands
        return _C.linear_forward(
            input.contiguous(),
            weight if weight.is_contiguous() else dense(weight),
            bias if bias is None else bias.contiguous(),
            input_scale,
            weight_scale,
            history,
            call.settings[:],  # The extension reads a plain tuple more quickly than a named one.
            self.variant(call.geometry) if call.geometry else None,
            call.dtype,
            copies,
            torch.get_num_threads(),
        )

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
        return _C.linear_backward(
            gradient.contiguous(),
            input if input is None else input.contiguous(),
            weight if weight.is_contiguous() else dense(weight),
            scales,
            history,
            call.settings[:],
            self.variant(call.geometry) if call.geometry else None,
            input_gradient,
            weight_gradient,
            for_bias,
            torch.get_num_threads(),
        )
