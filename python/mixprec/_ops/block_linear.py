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
from mixprec._core.numerics import (
    BF16_WEIGHT_GRADIENT,
    DTYPES,
    EXACT,
    FORWARD_FORMAT,
    FP8_DTYPES,
    GRADIENT_FORMAT,
    POWER_OF_TWO,
    Settings,
    copy_dtype,
)
from mixprec._ops.bilinear import Call, Geometry, Scales
from mixprec._ops.linear_kernels import LinearKernels, dense, is_transposed
from mixprec._ops.products import Operand, multiply

_WHOLE = 1 << 40
_BF16 = DTYPES.index(torch.bfloat16)


def _scale_rows(geometry: Geometry) -> int:
    """The rows at the head of an fp8 copy that hold its float32 scales."""
    block, _, rows = geometry
    return 4 * ((rows + block - 1) // block if block else torch.sym_min(rows, 1))


class _Rounder:
    def __init__(self, settings: Settings, geometry: Geometry) -> None:
        self._settings, self._geometry = settings, geometry
        self._block = geometry[0] or _WHOLE
        self._wide = torch.bfloat16 if settings[POWER_OF_TWO] else torch.float32

    def _cast(
        self, source: Tensor, target: Tensor, scales: Tensor | None, field: int, *block: int
    ) -> None:
        rule = (self._settings[field], bool(self._settings[POWER_OF_TWO]))
        rows, columns = block
        _C.cast_in_blocks(source, target, scales, rows, columns, *rule, torch.get_num_threads())

    def _parts(self, copy: Tensor) -> tuple[Tensor, Tensor]:
        head = _scale_rows(self._geometry)
        scales = copy[:head].flatten()
        return copy[head:], scales.view(torch.float32) if scales.numel() else scales.float()

    def round(self, matrix: Tensor, field: int, dim: int, square: bool = False) -> Operand:
        """The matrix, rounded in blocks along ``dim`` to the format in the settings' field."""
        if is_transposed(matrix):
            return self.round(matrix.t(), field, 1 - dim, square).transposed()
        rounded = matrix.new_empty(matrix.shape, dtype=self._wide)
        block = [self._block if square or own == dim else 1 for own in range(2)]
        self._cast(matrix.contiguous(), rounded, None, field, *block)
        return Operand(rounded, DTYPES.index(self._wide))

    def encode(self, input: Tensor, copy: Tensor) -> None:
        self._cast(input.contiguous(), *self._parts(copy), FORWARD_FORMAT, self._block, 1)

    def decode(self, copy: Tensor) -> Operand:
        codes, scales = self._parts(copy.contiguous())
        rounded = codes.new_empty(codes.shape, dtype=self._wide)
        self._cast(codes, rounded, scales, FORWARD_FORMAT, self._block, 1)
        return Operand(rounded, DTYPES.index(self._wide))


class BlockLinearKernels(LinearKernels):
    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return (*options, input.shape[0])

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        head = _scale_rows(geometry) if dtype in FP8_DTYPES else 0
        return input.new_empty((head + input.shape[0], input.shape[1]), dtype=dtype)

    def restore(self, copy: Tensor, scale: Tensor, call: Call) -> Tensor:
        if copy.dtype in FP8_DTYPES:
            copy = _Rounder(call.settings, call.geometry).decode(copy).tensor
        return copy.float()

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
        rounder = _Rounder(settings, geometry)
        copy = self.new_copy(input, geometry, copy_dtype(settings)) if copies else None
        if copy is not None and settings[BF16_WEIGHT_GRADIENT]:
            copy.copy_(input)
        elif copy is not None:
            rounder.encode(input, copy)
        x = rounder.round(input, FORWARD_FORMAT, 1)
        w = rounder.round(weight, FORWARD_FORMAT, 1, bool(geometry[1]))
        output = self.new_output(input, weight, geometry, dtype)
        bias = None if bias is None else bias.contiguous()
        multiply(x, w.transposed(), bias, output, bool(settings[EXACT]))
        return output, copy, (1.0, 1.0)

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
        rounder = _Rounder(settings, geometry)
        exact = bool(settings[EXACT])
        gradient = dense(gradient)
        if input_gradient is not None:
            g = rounder.round(gradient, GRADIENT_FORMAT, 1)
            w = rounder.round(weight, FORWARD_FORMAT, 0, bool(geometry[1]))
            multiply(g, w, None, input_gradient, exact)
        if weight_gradient is None:
            return
        assert input is not None
        if settings[BF16_WEIGHT_GRADIENT]:
            g, x = Operand(gradient, _BF16), Operand(dense(input), _BF16)
        else:
            g = rounder.round(gradient, GRADIENT_FORMAT, 0)
            is_copy = input.dtype in FP8_DTYPES
            x = rounder.decode(input) if is_copy else rounder.round(input, FORWARD_FORMAT, 0)
        if is_transposed(weight_gradient):
            multiply(x.transposed(), g, None, weight_gradient.t(), exact)
        else:
            multiply(g.transposed(), x, None, weight_gradient, exact)
