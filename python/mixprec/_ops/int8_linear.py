"""The shapes of a Linear layer that trains in int8.

The geometry is a bit for each product that is int8, and the sizes of the input.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec._core.recipes import Int8Recipe
from mixprec._ops.bilinear import BilinearCall, Geometry
from mixprec._ops.linear_kernels import LinearKernels

INT8_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = 1, 2, 4
# As in the C header.
_BLOCK, _PANEL, _SIGNS = 512, 16, 0x6B1D9C72


def int8_products(recipe: Int8Recipe) -> int:
    return (
        (0 if recipe.bf16_forward else INT8_OUTPUT)
        | (0 if recipe.bf16_input_gradient else _INPUT_GRADIENT)
        | (0 if recipe.bf16_weight_gradient else _WEIGHT_GRADIENT)
    )


def _copy_sizes(rows: int, features: int) -> tuple[int, int]:
    """The bytes of an 8-bit copy's codes, and of its scales."""
    panels, blocks = (features + _PANEL - 1) // _PANEL, (rows + _BLOCK - 1) // _BLOCK
    return panels * _PANEL * ((rows + 63) // 64 * 64), 4 * blocks * features


def saved_bytes(input: Tensor) -> int:
    """A few rows are kept as they are, since a copy is padded."""
    copy = sum(_copy_sizes(math.prod(input.shape[:-1]), input.shape[-1]))
    return min(copy, input.numel() * input.itemsize)


class Int8LinearKernels(LinearKernels):
    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        return (*options, *input.shape)

    def variant(self, geometry: Geometry) -> int:
        return geometry[0]

    def needs_copy(self, input: Tensor, call: BilinearCall) -> bool:
        if not call.geometry[0] & _WEIGHT_GRADIENT:
            return super().needs_copy(input, call)
        # The kernels would take an fp8 input for a copy.
        return input.itemsize == 1 or saved_bytes(input) < input.numel() * input.itemsize

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if not geometry[0] & _WEIGHT_GRADIENT:
            return super().new_copy(input, geometry, dtype)
        return input.new_empty(sum(_copy_sizes(*input.shape)), dtype=torch.float8_e4m3fn)

    def restore(self, copy: Tensor, scale: Tensor, call: BilinearCall) -> Tensor:
        products, rows, features = call.geometry
        if not products & _WEIGHT_GRADIENT or copy.numel() == 0:
            return copy.float().view(rows, features)
        codes, scales = copy.view(torch.uint8).split(_copy_sizes(rows, features))
        padded = (rows + 63) // 64 * 64
        codes = codes.view(-1, padded // 4, _PANEL, 4).permute(1, 3, 0, 2).reshape(padded, -1)
        steps = scales.view(torch.float32).view(-1, features).repeat_interleave(_BLOCK, 0)
        rotated = (codes[:, :features].float() - 128) * steps[:padded]
        pair = rotated.new_tensor([[1, 1], [1, -1]])
        signs = rotated.new_tensor([[-1 if _SIGNS >> i & 1 else 1] for i in range(32)])
        inverse = signs * functools.reduce(torch.kron, [pair] * 5) / 8
        with torch.autocast("cpu", enabled=False):
            return (inverse @ rotated.view(-1, 32, features)).flatten(0, 1)[:rows]
