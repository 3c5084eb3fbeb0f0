"""int8 codes in the integer kernels' layout, which is the same for every backend.

Packed codes are [groups, panels, words, 16, 4]: each panel has 16 rows of a group, in words of four
codes with the sign bit inverted. A convolution's rows have their channels last. The plain shape is
kept beside them, and is empty for codes that are not packed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.library import define_kernel

PANEL_ROWS = 16
_WORD = 4
_DEPTH_UNIT = 64
_SIGN_BIT = -128


def _packed_shape(shape: Sequence[int], groups: int) -> tuple[int, ...]:
    words = -(-math.prod(shape[1:]) // _DEPTH_UNIT) * (_DEPTH_UNIT // _WORD)
    return groups, -(-(shape[0] // groups) // PANEL_ROWS), words, PANEL_ROWS, _WORD


def repays_packing(shape: Sequence[int], groups: int) -> bool:
    """Whether the padding adds at most an eighth. Other weights are packed in each call."""
    return 0 < 8 * math.prod(_packed_shape(shape, groups)) <= 9 * math.prod(shape)


def pack(codes: Tensor, groups: int) -> Tensor:
    packed = codes.new_empty(_packed_shape(codes.shape, groups))
    _C.pack_codes(codes.movedim(1, -1).contiguous(), packed, torch.get_num_threads())
    return packed


def _unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    rows = packed.new_empty((shape[0], *shape[2:], shape[1]))
    _C.unpack_codes(packed.contiguous(), rows, torch.get_num_threads())
    # `contiguous` would leave a 1 x 1 filter with strides that stock takes for channels last.
    return rows.movedim(-1, 1).flatten().view(shape)


_unpack_operator = define_kernel(
    "_unpack_codes(Tensor packed, int[] shape) -> Tensor",
    _unpack,
    lambda packed, shape: packed.new_empty(shape),
)


def plain_codes(codes: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy if they are packed."""
    return _unpack_operator(codes, shape) if shape else codes


def stand_in(codes: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor with the plain codes' sizes, dtype and strides, for code that reads no more."""
    return codes.new_empty(shape, device="meta") if shape else codes


def _places(packed: Tensor, shape: Sequence[int], rows: Tensor) -> tuple[Tensor, ...]:
    group_rows = shape[0] // packed.shape[0]
    within = rows % group_rows
    return rows // group_rows, within // PANEL_ROWS, within % PANEL_ROWS


def read_rows(packed: Tensor, shape: Sequence[int], rows: Tensor) -> Tensor:
    """``codes[rows]`` of the plain codes. The indices must be in range."""
    group, panel, row = _places(packed, shape, rows)
    lines = packed[group, panel, :, row].flatten(-2)[..., : math.prod(shape[1:])] ^ _SIGN_BIT
    return lines.unflatten(-1, (*shape[2:], shape[1])).movedim(-1, 1 - len(shape))


def look_up(packed: Tensor, depth: int, rows: Tensor) -> Tensor:
    """As `read_rows` for a matrix, in operators that nested indices and traces also take."""
    words = packed.shape[2]
    rows = rows.long().unsqueeze(-1)
    within = rows % PANEL_ROWS
    places = (rows - within) * words + within + PANEL_ROWS * torch.arange(words, device="cpu")
    lines = torch.nn.functional.embedding(places, packed.view(-1, _WORD)).flatten(-2)
    return lines.narrow(-1, 0, depth) ^ _SIGN_BIT


def write_rows(packed: Tensor, shape: Sequence[int], rows: Tensor, codes: Tensor) -> None:
    lines = codes.movedim(1, -1).flatten(1)
    lines = torch.nn.functional.pad(lines, (0, packed.shape[2] * _WORD - lines.shape[1]))
    group, panel, row = _places(packed, shape, rows)
    packed[group, panel, :, row] = (lines ^ _SIGN_BIT).unflatten(1, (-1, _WORD))
