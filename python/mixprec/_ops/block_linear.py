"""A Linear layer with an fp8 scale for each block of values.

Blocks run along the dimension that a product sums over, so each of the three products rounds
its operands anew. An fp8 value times a power of two is a bf16 value, which the fast routes take;
other scales need float32 and FMA.

The geometry is the block size (0 for whole rows), whether weight blocks are square, and the
number of rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import DTYPES, FP8_DTYPES
from mixprec._ops.bilinear import BilinearCall, Geometry, Operands, Saved, Scales
from mixprec._ops.gemm import Operand, multiply
from mixprec._ops.linear_kernels import LinearKernels, dense, is_transposed

_WHOLE = 1 << 40  # a block size that no row reaches
_BF16 = DTYPES.index(torch.bfloat16)


def _scale_rows(geometry: Geometry) -> int:
    """The rows at the head of an fp8 copy that hold its float32 scales."""
    block, _, rows = geometry
    return 4 * ((rows + block - 1) // block if block else torch.sym_min(rows, 1))


class _Rounder:
    def __init__(self, call: BilinearCall) -> None:
        block, square, _ = self._geometry = call.geometry
        self._block, self._square = block or _WHOLE, bool(square)
        self._format = call.settings.forward_format
        self._power_of_two = bool(call.settings.power_of_two)
        self._wide = torch.bfloat16 if self._power_of_two else torch.float32

    def _cast(
        self, source: Tensor, target: Tensor, scales: Tensor | None, format: int, *block: int
    ) -> None:
        rows, columns = block
        rule = (format, self._power_of_two)
        _C.cast_in_blocks(source, target, scales, rows, columns, *rule, torch.get_num_threads())

    def _parts(self, copy: Tensor) -> tuple[Tensor, Tensor]:
        head = _scale_rows(self._geometry)
        scales = copy[:head].flatten()
        return copy[head:], scales.view(torch.float32) if scales.numel() else scales.float()

    def round(self, matrix: Tensor, format: int, dim: int, square: bool = False) -> Operand:
        """The matrix, rounded in blocks along ``dim``."""
        if is_transposed(matrix):
            return self.round(matrix.t(), format, 1 - dim, square).transposed()
        rounded = matrix.new_empty(matrix.shape, dtype=self._wide)
        block = [self._block if square or own == dim else 1 for own in range(2)]
        self._cast(matrix.contiguous(), rounded, None, format, *block)
        return Operand(rounded, DTYPES.index(self._wide))

    def round_weight(self, weight: Tensor, dim: int) -> Operand:
        return self.round(weight, self._format, dim, self._square)

    def encode(self, input: Tensor, copy: Tensor) -> None:
        self._cast(input.contiguous(), *self._parts(copy), self._format, self._block, 1)

    def decode(self, copy: Tensor) -> Operand:
        codes, scales = self._parts(copy.contiguous())
        rounded = codes.new_empty(codes.shape, dtype=self._wide)
        self._cast(codes, rounded, scales, self._format, self._block, 1)
        return Operand(rounded, DTYPES.index(self._wide))


class BlockLinearKernels(LinearKernels):
    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return (*options, input.shape[0])

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        head = _scale_rows(geometry) if dtype in FP8_DTYPES else 0
        return input.new_empty((head + input.shape[0], input.shape[1]), dtype=dtype)

    def restore(self, copy: Tensor, scale: Tensor, call: BilinearCall) -> Tensor:
        if copy.dtype in FP8_DTYPES:
            copy = _Rounder(call).decode(copy).tensor
        return copy.float()

    def run_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight, bias, *_ = operands
        settings, geometry = call.settings, call.geometry
        rounder = _Rounder(call)
        copy = self.new_copy(input, geometry, settings.copy_dtype()) if copies else None
        if copy is not None and settings.bf16_weight_gradient:
            copy.copy_(input)
        elif copy is not None:
            rounder.encode(input, copy)
        x = rounder.round(input, settings.forward_format, 1)
        w = rounder.round_weight(weight, 1)
        output = self.new_output(input, weight, geometry, call.dtype)
        bias = None if bias is None else bias.contiguous()
        multiply(x, w.transposed(), bias, output, bool(settings.exact))
        return output, copy, (1.0, 1.0)

    def fill_gradients(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
    ) -> None:
        input, weight, settings = saved.input, saved.weight, call.settings
        rounder, exact = _Rounder(call), bool(settings.exact)
        gradient = dense(gradient)
        if input_gradient is not None:
            g = rounder.round(gradient, settings.gradient_format, 1)
            w = rounder.round_weight(weight, 0)
            multiply(g, w, None, input_gradient, exact)
        if weight_gradient is None:
            return
        assert input is not None
        if settings.bf16_weight_gradient:
            g, x = Operand(gradient, _BF16), Operand(dense(input), _BF16)
        else:
            g = rounder.round(gradient, settings.gradient_format, 0)
            is_copy = input.dtype in FP8_DTYPES
            x = (
                rounder.decode(input)
                if is_copy
                else rounder.round(input, settings.forward_format, 0)
            )
        if is_transposed(weight_gradient):
            multiply(x.transposed(), g, None, weight_gradient.t(), exact)
        else:
            multiply(g.transposed(), x, None, weight_gradient, exact)
