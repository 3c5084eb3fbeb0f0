"""int8 codes in the integer kernels' layout, which is the same for every backend.

Packed codes are [groups, panels, words, 16, 4]: each panel has 16 rows of a group, in words of four
codes with the sign bit inverted. A convolution's rows have their channels last. The plain shape is
kept beside them, and is empty for codes that are not packed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mixprec import _C
from mixprec._ops.library import define_kernel
from mixprec._torch.tracing import is_recorded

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


def _with_channels_first(rows: Tensor, shape: Sequence[int]) -> Tensor:
    # `contiguous` would leave a 1 x 1 filter with strides that stock takes for channels last.
    return rows.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1).flatten().view(shape)


def _unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    rows = packed.new_empty((shape[0], math.prod(shape[1:])))
    _C.unpack_codes(packed.contiguous(), rows, torch.get_num_threads())
    return _with_channels_first(rows, shape)


_unpack_operator = define_kernel(
    "_unpack_codes(Tensor packed, int[] shape) -> Tensor",
    _unpack,
    lambda packed, shape: packed.new_empty(shape),
)


def plain_codes(codes: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy if they are packed."""
    if not shape:
        return codes
    if not is_recorded():
        return _unpack_operator(codes, shape)
    # Stock operators are slower, but ONNX knows them.
    lines = codes.transpose(2, 3).flatten(3).flatten(1, 2)
    rows = lines[:, : shape[0] // codes.shape[0], : math.prod(shape[1:])] ^ _SIGN_BIT
    return _with_channels_first(rows, shape)


def stand_in(codes: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor with the plain codes' sizes, dtype and strides, for code that reads no more."""
    return codes.new_empty(shape, device="meta") if shape else codes


def _word_places(packed: Tensor, shape: Sequence[int], rows: Tensor) -> Tensor:
    """The indices of each row's words, along a new last dimension."""
    groups, panels, words = packed.shape[:3]
    rows = rows.long().unsqueeze(-1)
    if len(shape) > 2:  # A convolution's groups are padded one by one.
        group_rows = shape[0] // groups
        rows = rows + rows // group_rows * (panels * PANEL_ROWS - group_rows)
    within = rows % PANEL_ROWS
    return (rows - within) * words + within + PANEL_ROWS * torch.arange(words, device=packed.device)


def _read_rows(packed: Tensor, shape: Sequence[int], rows: Tensor) -> Tensor:
    words = torch.nn.functional.embedding(_word_places(packed, shape, rows), packed.view(-1, _WORD))
    lines = words.flatten(-2).narrow(-1, 0, math.prod(shape[1:])) ^ _SIGN_BIT
    if len(shape) == 2:
        return lines
    return lines.unflatten(-1, (*shape[2:], shape[1])).movedim(-1, 1 - len(shape))


_look_up = define_kernel(
    "_packed_embedding(Tensor rows, Tensor packed, int[] shape) -> Tensor",
    lambda rows, packed, shape: _read_rows(packed, shape, rows).contiguous(),
    lambda rows, packed, shape: packed.new_empty((*rows.shape, shape[1])),
)


def read_rows(packed: Tensor, shape: Sequence[int], rows: Tensor) -> Tensor:
    """``codes[rows]`` of the plain codes. The indices must be in range, and may be nested."""
    if is_dynamo_compiling() and len(shape) == 2 and not (is_recorded() or rows.is_nested):
        return _look_up(rows, packed, shape)  # A program does this in one step.
    return _read_rows(packed, shape, rows)


def write_rows(packed: Tensor, shape: Sequence[int], rows: Tensor, codes: Tensor) -> None:
    lines = codes.movedim(1, -1).flatten(1)
    lines = torch.nn.functional.pad(lines, (0, packed.shape[2] * _WORD - lines.shape[1]))
    words = (lines ^ _SIGN_BIT).unflatten(1, (-1, _WORD))
    packed.view(-1, _WORD)[_word_places(packed, shape, rows)] = words
