"""Letting accelerate offload a frozen weight.

accelerate saves the weight's entry of the state dict, which is its codes, and moves the weight to
the meta device. To bring it back, it calls the weight's class with that entry and nothing else. So
the class itself has to know the scales.
"""

import zlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from mixprec._ops.frozen import INT4
from mixprec.nn._frozen.stored import Stored, as_rows
from mixprec.nn._frozen.weight import FrozenWeight, frozen_parameter


class _Offloaded(FrozenWeight):
    """A weight on the meta device whose scales stay in memory. Each has a subclass of its own."""

    # By the checksum of the codes, since a write to the weight changes both.
    scales_for: ClassVar[dict[int, Stored]]
    latest: ClassVar[FrozenWeight]

    @property
    def shape(self) -> Any:  # type: ignore[override]
        shape = _ShapeOfEither(self.size())
        shape.of_codes = self.held.shape if self.stored.precision is INT4 else self.size()
        return shape

    @classmethod
    def _parameter_for(cls, value: Tensor) -> Any:
        if isinstance(value, FrozenWeight) or value.is_meta:
            return super()._parameter_for(value)
        like, dtype = cls.latest, value.dtype
        with torch.inference_mode(False):
            if value.dim() == like.dim():  # peft offloads the values of a merged weight.
                stored = like.stored_for(value)
            else:
                codes = value.squeeze(-1)
                if like.stored.precision is not INT4:
                    codes = as_rows(codes, like.transposed, like.stored.experts)
                codes = codes.to(like.held.dtype, copy=True).contiguous()
                if (known := cls.scales_for.get(_checksum(codes))) is None:
                    raise ValueError("these are not the codes that this frozen weight offloaded")
                stored = known.mapped(torch.clone).with_codes(codes)
                # accelerate would cache the result under the address of its float copy of the
                # codes, so the copy must not keep one.
                value.data = value.new_empty(0)
        weight = frozen_parameter(stored, dtype, like.transposed)
        weight.offload_state = cls
        return weight


class _ShapeOfEither(tuple[int, ...]):
    """A weight's shape. accelerate compares it with that of the codes, which ends in a 1."""

    of_codes: tuple[int, ...]

    def __ne__(self, other: Any) -> bool:
        return other not in (tuple(self), (*self.of_codes, 1))

    def numel(self) -> int:
        return torch.Size(self).numel()


def offload(weight: FrozenWeight, dtype: torch.dtype) -> Tensor:
    cls: Any = weight.offload_state or type("FrozenWeight", (_Offloaded,), {"scales_for": {}})
    with torch.inference_mode(False):
        codes = weight.stored.codes()
        stored = weight.stored.with_codes(codes.to("meta"))
        cls.scales_for[_checksum(codes)] = stored.mapped(torch.clone)
        cls.latest = FrozenWeight(stored, dtype, weight.transposed)
        return cls(stored, dtype, weight.transposed)


def _checksum(codes: Tensor) -> int:
    return zlib.crc32(codes.contiguous().view(torch.uint8).numpy().data)
