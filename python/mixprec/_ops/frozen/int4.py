"""Weights at 4 bits: weight = scale x (code - zero / 16), in groups along each row.

Packed codes are int8 [experts, panels, lines, 16, 4], and their scales [experts, panels, groups,
16], as the C header describes them. A single matrix counts as one expert.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixprec import _C
from mixprec._ops.frozen.packing import PANEL_ROWS
from mixprec._ops.library import define_kernel

GROUP_UNIT = 32
MAX_DEPTH = 65536  # MP_INT8_DEPTH
ZERO_STEPS = 16  # of a zero point, from one code to the next


class Affine(NamedTuple):
    """A matrix that is not packed."""

    codes: Tensor  # uint8, from 0 to 15
    scales: Tensor  # [rows, groups], as float32, bfloat16 or float16
    zeros: Tensor  # uint8, likewise


def check_group_size(size: object) -> None:
    if type(size) is not int or not 0 < size <= MAX_DEPTH or size % GROUP_UNIT:
        raise ValueError(
            f"group_size must be a multiple of {GROUP_UNIT}, up to {MAX_DEPTH}, got {size!r}"
        )


def packed_shapes(shape: Sequence[int], group_size: int, experts: int) -> list[tuple[int, ...]]:
    """Of the codes and of the scales."""
    panels, groups = -(-(shape[0] // experts) // PANEL_ROWS), -(-shape[1] // group_size)
    lines = -(-groups // 4) + 4 * -(-shape[1] // GROUP_UNIT)
    return [(experts, panels, lines, PANEL_ROWS, 4), (experts, panels, groups, PANEL_ROWS)]


def round_to_groups(
    weight: Tensor, group_size: int, importance: Tensor | None = None
) -> tuple[Affine, float]:
    """Given each column's ``importance``, it fits the groups and returns their relative error."""
    rows, groups = len(weight), -(-weight.shape[1] // group_size)
    codes, zeros = (weight.new_empty(x, dtype=torch.int8) for x in (weight.shape, (rows, groups)))
    scales, sums = (weight.new_empty((rows, x), dtype=torch.float32) for x in (groups, 2))
    error = 0.0
    if not weight.is_meta:
        values = weight.detach().resolve_neg().contiguous()
        values = values.float() if values.itemsize not in (2, 4) else values
        results = codes, scales, zeros, sums
        _C.round_to_int4(values, importance, group_size, *results, torch.get_num_threads())
        error = float(torch.div(*sums.double().sum(0)).sqrt().nan_to_num(0.0))
    return Affine(codes.view(torch.uint8), scales.bfloat16(), zeros.view(torch.uint8)), error


def pack(matrix: Affine, experts: int) -> tuple[Tensor, Tensor]:
    def in_panels(rows: Tensor, unit: int) -> Tensor:
        stack = rows.unflatten(0, (experts, -1))
        margins = 0, -stack.shape[2] % unit, 0, -stack.shape[1] % PANEL_ROWS
        return (pad(stack, margins) if any(margins) else stack).unflatten(1, (-1, PANEL_ROWS))

    words = in_panels(matrix.codes.contiguous(), GROUP_UNIT).view(torch.int32)
    lines = words[..., ::2].add(words[..., 1::2], alpha=16).mT
    zeros = (
        in_panels(matrix.zeros, 4).mT.flatten(2).view(torch.int32).unflatten(2, (-1, PANEL_ROWS))
    )
    codes = torch.cat([zeros, lines], 2).contiguous().unsqueeze(-1).view(torch.int8)
    return codes, in_panels(matrix.scales, 1).mT.contiguous()


def unpack(codes: Tensor, scales: Tensor, shape: Sequence[int]) -> Affine:
    def as_rows(panels: Tensor, length: int) -> Tensor:
        return panels.flatten(1, 2)[:, : shape[0] // len(codes), :length].flatten(0, 1)

    groups = scales.shape[2]
    zeros, lines = codes.view(torch.uint8).tensor_split([-(-groups // 4)], 2)
    words = lines.transpose(2, 3)
    return Affine(
        as_rows(torch.cat([words & 15, words >> 4], -1).flatten(3), shape[1]),
        as_rows(scales.mT, groups),
        as_rows(zeros.flatten(2).unflatten(2, (-1, PANEL_ROWS)).mT, groups),
    )


def _new_matrix(codes: Tensor, scales: Tensor, shape: Sequence[int], group_size: int) -> Tensor:
    return codes.new_empty(shape, dtype=torch.float32)


def _decode(codes: Tensor, scales: Tensor, shape: Sequence[int], group_size: int) -> Tensor:
    result = _new_matrix(codes, scales, shape, group_size)
    operands = codes.contiguous(), scales.contiguous()
    _C.decode_int4(*operands, group_size, result, torch.get_num_threads())
    return result


decode = define_kernel(
    "_decode_int4(Tensor codes, Tensor scales, int[] shape, int group_size) -> Tensor",
    _decode,
    _new_matrix,
)
