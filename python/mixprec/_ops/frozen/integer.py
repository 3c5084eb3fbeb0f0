"""Which frozen layers multiply int8 by int8, and ``torch.ops.mp.int8_matmul``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.checks import check_same_device, check_tensor
from mixprec._ops.frozen.scheme import UNROUNDED, Scheme
from mixprec._ops.library import define_kernel

_LONGEST_SUM = 2**17 - 1  # One more product of -128 and -128 would overflow int32.


def why_weights_only(shape: Sequence[int], transposed: bool, groups: int) -> str | None:
    """Why a convolution with int8 weights leaves its input unrounded, whatever its scheme."""
    if transposed:
        return "transposed convolutions have no int8 kernel"
    if groups > 1 and shape[1] == 1:
        return "a depthwise sum is too short to repay rounding the input"
    return None


def multiplies_integers(
    codes: Tensor, scheme: Scheme, transposed: bool = False, groups: int = 1
) -> bool:
    """Whether 8-bit codes go to the int8 kernel. It takes no block scales, and no empty weight."""
    return (
        codes.dtype is torch.int8
        and scheme.activations != UNROUNDED
        and not scheme.block_rows
        and codes.numel() > 0
        and why_weights_only(codes.shape, transposed, groups) is None
    )


def is_int4(scheme: Scheme, plain_shape: Sequence[int]) -> bool:
    """No other codes are both packed and scaled in blocks."""
    return bool(plain_shape) and scheme.block_rows != 0


def _new_sums(input: Tensor, other: Tensor) -> Tensor:
    check_tensor("input", input, (torch.int8,))
    check_tensor("other", other, (torch.int8,))
    check_same_device(input, other=other)
    if input.dim() != 2 or other.dim() != 2 or input.shape[1] != other.shape[0]:
        raise RuntimeError(
            f"int8_matmul takes shapes [m, k] and [k, n], got {tuple(input.shape)} and"
            f" {tuple(other.shape)}"
        )
    if input.shape[1] > _LONGEST_SUM:
        raise RuntimeError(
            f"int8_matmul takes k up to {_LONGEST_SUM}, since int32 could overflow beyond it; got"
            f" {input.shape[1]}"
        )
    return input.new_empty((input.shape[0], other.shape[1]), dtype=torch.int32)


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    sums = _new_sums(input, other)
    if input.numel() == 0 or other.numel() == 0:
        return sums.zero_()
    columns = other.t().contiguous()
    _C.int8_matmul(input.contiguous(), columns, sums.view(torch.float32), torch.get_num_threads())
    return sums


define_kernel("int8_matmul(Tensor input, Tensor other) -> Tensor", _matmul, _new_sums)
