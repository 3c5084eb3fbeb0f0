"""The shapes of a Linear layer with an fp8 scale for each block of values.

The geometry is the block size (0 for whole rows), whether weight blocks are square, and the
number of rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec._core.numerics import FP8_DTYPES
from mixprec._ops.bilinear import BilinearCall, Geometry
from mixprec._ops.linear_kernels import LinearKernels

_WHOLE = 1 << 40  # a block length that no row reaches


def _scale_rows(geometry: Geometry) -> int:
    """The rows at the head of an fp8 copy that hold its float32 scales."""
    block, _, rows = geometry
    return 4 * ((rows + block - 1) // block if block else torch.sym_min(rows, 1))


def block_variant(geometry: Geometry) -> tuple[int, bool]:
    return geometry[0] or _WHOLE, bool(geometry[1])


class BlockLinearKernels(LinearKernels):
    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return (*options, input.shape[0])

    def variant(self, geometry: Geometry) -> tuple[int, bool]:
        return block_variant(geometry)

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        head = _scale_rows(geometry) if dtype in FP8_DTYPES else 0
        return input.new_empty((head + input.shape[0], input.shape[1]), dtype=dtype)

    def restore(self, copy: Tensor, scale: Tensor, call: BilinearCall) -> Tensor:
        if copy.dtype not in FP8_DTYPES or copy.numel() == 0:
            return copy[len(copy) - call.geometry[2] :].float()
        head, codes = copy.contiguous().tensor_split([_scale_rows(call.geometry)])
        scales = head.flatten().view(torch.float32).view(-1, codes.shape[1])
        blocks = torch.arange(len(codes), device=copy.device) // self.variant(call.geometry)[0]
        return codes.float() * scales[blocks]
