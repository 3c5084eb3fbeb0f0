"""A mixture's experts, with frozen weights."""

import functools

import torch
from torch import Tensor

from mixprec._autocast import output_dtype
from mixprec._core.numerics import BF16
from mixprec._ops.grouped import for_each_choice, grouped_frozen, grouped_linear, is_transformed
from mixprec.nn._experts import LowRank, Mixture
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._layer import needs_stock


class QuantizedExperts(Mixture, QuantizedLayer):
    _mp_may_be_int4 = True

    @property
    def _mp_transposed(self) -> bool:  # type: ignore[override]
        return bool(self.is_transposed)

    def _mp_takes_low_rank(self, input: Tensor) -> bool:
        is_frozen = len(self._mp_weights()) == len(self._mp_frozen)
        return is_frozen and not (is_transformed() or needs_stock(input))

    def _mp_compute(
        self, input: Tensor, indices: Tensor, weights: Tensor, terms: LowRank = ()
    ) -> Tensor:
        multiply = functools.partial(self._mp_multiply, terms)
        return self._mp_mix(multiply, input, indices, weights, output_dtype(input))

    def _mp_multiply(
        self,
        terms: LowRank,
        name: str,
        input: Tensor,
        indices: Tensor,
        sums: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        stored, scheme, rows = self._mp_stored(name), self._mp_frozen[name].scheme, input
        if stored.order is not None:
            order = stored.order[indices.clamp(0, stored.experts - 1)].long()
            rows = for_each_choice(input, indices).gather(2, order)
        form = scheme, stored.experts, stored.plain_shape
        output = grouped_frozen(rows, stored.held, stored.scales, indices, *form, sums, dtype)
        for left, right, scale in [term[1:] for term in terms if term[0] == name]:
            first, second = (left.mT, right.mT) if self.is_transposed else (right, left)
            inner = grouped_linear(input, first, indices, BF16, False, torch.float32) * scale
            output = output + grouped_linear(inner, second, indices, BF16, sums, dtype)
        return output
