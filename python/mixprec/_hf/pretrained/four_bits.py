"""The groups of a published 4-bit weight: weight = scale x (code - zero)."""

from collections.abc import Callable

import torch
from torch import Tensor

from mixprec._hf.pretrained.files import FileTensor
from mixprec._hf.pretrained.packed import awq_nibbles, nibbles
from mixprec._hf.pretrained.scales import Companions, read_scale
from mixprec._hf.pretrained.schemes import Declared
from mixprec._ops.frozen import int4

_MIDDLE = 8  # the zero of a symmetric scheme
_ONES = 0x11111111  # GPTQ's version 1 takes this from each word of zeros, with its borrows.


class Groups:
    """Of one stored matrix. Shapes are checked at once, and values as they are read."""

    def __init__(self, weight: FileTensor, declared: Declared, companions: Companions) -> None:
        if len(weight.shape) != 2 or not 0 < weight.shape[1] <= int4.MAX_DEPTH:
            raise weight.error(f"must be a matrix with up to {int4.MAX_DEPTH} inputs, to be 4-bit")
        self._weight, self._packing = weight, declared.packing
        rows, depth = weight.shape
        self.size = declared.block[1] or -(-depth // int4.GROUP_UNIT) * int4.GROUP_UNIT
        groups, words = -(-depth // self.size), -(-rows // 8)

        def take(name: str, is_needed: bool, *shapes: tuple[int, ...]) -> FileTensor | None:
            found = companions.take(weight, name)
            if found is None and is_needed:
                raise weight.error(f"is 4-bit, but its {name} is missing")
            if found is not None and found.shape not in shapes:
                raise found.error(
                    f"has shape {list(found.shape)}, not the {list(shapes[0])} of a weight of shape"
                    f" {[rows, depth]} in groups of {self.size}"
                )
            return found

        if self._packing is None:
            self._step = take("weight_scale", True, (rows, groups))
            shapes = (words, groups), (rows, groups)
            self._zero = take("weight_zero_point", declared.asymmetric_weights, *shapes)
        else:
            self._step = take("scales", True, (groups, rows))
            self._zero = take("qzeros", True, (groups, words))
        self._group_index = take(
            "g_idx" if self._packing else "weight_g_idx", declared.is_reordered, (depth,)
        )

    def scales(self) -> Tensor:
        assert self._step is not None
        return read_scale(self._step).t() if self._packing else read_scale(self._step)

    def zeros(self) -> Tensor:
        """uint8, from 0 to 15."""
        zero, rows = self._zero, self._weight.shape[0]
        if zero is None:
            return torch.full(
                (rows, -(-self._weight.shape[1] // self.size)), _MIDDLE, dtype=torch.uint8
            )
        values = zero.read()
        if self._packing is None and (zero.dtype, zero.shape[0]) == (torch.int8, rows):
            if ((values < -_MIDDLE) | (values >= _MIDDLE)).any():
                raise zero.error("holds a zero point that does not fit 4 bits")
            return (values + _MIDDLE).byte()
        if zero.dtype != torch.int32 or (self._packing is None and zero.shape[0] != -(-rows // 8)):
            raise zero.error(f"is {zero.dtype} of shape {list(zero.shape)}, not packed into int32")
        unpack: Callable[[Tensor], Tensor] = awq_nibbles if self._packing == "awq" else nibbles
        words = values.t() if self._packing is None else values + _ONES * (self._packing == "gptq")
        return unpack(words).t()[:rows]

    def order(self) -> Tensor:
        """The inputs, sorted by their groups."""
        plain = torch.arange(self._weight.shape[1], dtype=torch.int32)
        if (index := self._group_index) is None or (values := index.read().double()).eq(-1).all():
            return plain  # compressed-tensors marks an unused index so.
        groups, order = values.sort(stable=True)
        if not groups.equal((plain // self.size).double()):
            raise index.error(f"does not put {self.size} inputs into each group")
        return order.int()

    def codes(self) -> Tensor:
        """Its columns are in the inputs' own order. Float weights are rounded with the scales."""
        values = self._weight.read()
        if self._weight.is_4_bit:
            return values
        if values.dtype is torch.int8:
            if ((values < -_MIDDLE) | (values >= _MIDDLE)).any():
                raise self._weight.error("holds a code that does not fit 4 bits")
            return (values + _MIDDLE).byte()
        group = self.order().argsort() // self.size
        steps = (values / self.scales()[:, group].to(values.dtype)).nan_to_num(0.0)
        return (
            (steps + (self.zeros()[:, group].char() - _MIDDLE))
            .round()
            .add(_MIDDLE)
            .clamp(0, 15)
            .byte()
        )


def without_idle_scales(matrix: int4.Affine, group_size: int) -> int4.Affine:
    """A group of zeros may have any scale, but the largest one sets a row's step in int8."""
    codes = matrix.codes
    if extra := -codes.shape[1] % group_size:
        codes = torch.cat([codes, codes[:, -1:].expand(-1, extra)], 1)
    low, high = codes.unflatten(1, (-1, group_size)).aminmax(dim=2)
    is_idle = (low == high) & (low * int4.ZERO_STEPS == matrix.zeros)
    return matrix._replace(scales=matrix.scales.masked_fill(is_idle, 0))
