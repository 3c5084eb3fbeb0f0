"""The form in which a weight is stored at 4 bits."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.commits import finish
from mixprec._ops.frozen import INT4, int4
from mixprec.nn._frozen.stored import ALL_ROWS, Stored


class Int4Stored(Stored):
    """Its codes are always packed, and its blocks are the groups of a row.

    With an ``order`` of [experts or 1, in], column j of the codes belongs to the input order[j].
    """

    @property
    def precision(self) -> torch.dtype:
        return INT4

    def codes(self) -> Tensor:
        return self.held

    def with_codes(self, codes: Tensor, **changes: Any) -> Stored:
        return replace(self, held=codes, **changes)

    def hold_for(self, groups: int | None) -> None:
        changes = {"checked": _C.CheckedWeight(), "layouts_chosen": self.layouts_chosen + 1}
        finish(functools.partial(vars(self).update, changes))

    def form(self) -> tuple[Any, ...]:
        return *super().form(), self.scales.dtype, self.order is None

    def dequantized(self) -> Tensor:
        if self.held.is_meta:
            return self.held.new_empty(self.shape, dtype=torch.float32)
        values = int4.decode(self.held, self.scales, self.shape, self.block_cols)
        values = values if self.order is None else gathered(values, self.order.argsort())
        return self._with_columns(values)

    def rows(self, indices: Tensor) -> Tensor:
        return torch.nn.functional.embedding(indices, self.dequantized())

    def requantized(self, values: Tensor, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Stored:
        values, fits = values.detach(), values.shape == self.shape
        is_real = not (values.is_meta or self.held.is_meta)
        kept = None
        if fits and is_real:
            kept = (values == self.dequantized().to(dtype).to(values.dtype)).all(1, keepdim=True)
            if kept.all():
                return self
        if is_real:
            self.warn_of_rounding()
        order = self.order if fits else None
        columns: dict[str, Any] = {}
        if fits and self.column_scales is not None and self.column_means is not None:
            values = (values.float() - self.column_means) / self.column_scales
            columns = {"column_scales": self.column_scales, "column_means": self.column_means}
        values = values if order is None else gathered(values, order)
        importance = values.new_ones(values.shape[1], dtype=torch.float32)
        new, _ = int4.round_to_groups(values, self.block_cols, importance)
        new = new._replace(scales=new.scales.to(self.scales.dtype))
        if kept is not None:
            old = int4.unpack(self.held, self.scales, self.shape)
            new = int4.Affine(*(torch.where(kept, *pair) for pair in zip(old, new, strict=True)))
        return replace(
            store_int4(new, self.block_cols, self.experts, order), warned=self.warned, **columns
        )


def gathered(rows: Tensor, order: Tensor) -> Tensor:
    """The columns of each expert's rows, in its ``order``."""
    stack = rows.unflatten(0, (len(order), -1))
    return stack.gather(2, order.long()[:, None].expand(stack.shape)).flatten(0, 1)


def store_int4(
    matrix: int4.Affine, group_size: int, experts: int = 0, order: Tensor | None = None
) -> Int4Stored:
    (codes, scales), shape = int4.pack(matrix, experts or 1), tuple(matrix.codes.shape)
    return Int4Stored(
        codes, scales, None, None, 1, group_size, plain_shape=shape, experts=experts, order=order
    )
