"""How one shard of a gradient bucket is written as bytes."""

from typing import Protocol

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import DTYPES

# A shard's length is a multiple of this.
ALIGNMENT = 32
_VALUES_PER_SCALE = 128  # A judgement: the fp32 scales then add 3% to a message.


class Codec(Protocol):
    def size(self, count: int) -> int:
        """The bytes that ``count`` values take."""

    def encode(self, values: Tensor, message: Tensor) -> None: ...

    def decode(self, message: Tensor, values: Tensor) -> None: ...


class SixteenBits:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def size(self, count: int) -> int:
        return 2 * count

    def encode(self, values: Tensor, message: Tensor) -> None:
        _C.cast(values, message.view(self._dtype), None, True, torch.get_num_threads())

    def decode(self, message: Tensor, values: Tensor) -> None:
        _C.cast(message.view(self._dtype), values, None, False, torch.get_num_threads())


class ScaledFp8:
    """E4M3 values, and then their scales. An infinity becomes NaN.

    Scales are powers of two, so a decoded value is exact in a bf16 bucket too.
    """

    def size(self, count: int) -> int:
        blocks = -(-count // (ALIGNMENT * _VALUES_PER_SCALE))
        return count + 4 * ALIGNMENT * blocks

    def encode(self, values: Tensor, message: Tensor) -> None:
        stored, scales = self._parts(message, len(values))
        self._cast(values, stored, scales)

    def decode(self, message: Tensor, values: Tensor) -> None:
        stored, scales = self._parts(message, len(values))
        self._cast(stored, values, scales)

    def _parts(self, message: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return message[:count].view(torch.float8_e4m3fn), message[count:].view(torch.float32)

    def _cast(self, source: Tensor, target: Tensor, scales: Tensor) -> None:
        # The kernel's blocks run down the columns.
        matrices = source.view(-1, ALIGNMENT), target.view(-1, ALIGNMENT)
        rule = DTYPES.index(torch.float8_e4m3fn), True
        _C.cast_in_blocks(*matrices, scales, _VALUES_PER_SCALE, *rule, torch.get_num_threads())
