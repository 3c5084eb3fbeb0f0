"""A mixture's experts, with frozen weights."""

from typing import Any

from torch import Tensor

from mixprec._autocast import output_dtype
from mixprec._ops.grouped import grouped_frozen
from mixprec.nn._experts import Mixture
from mixprec.nn._frozen.base import QuantizedLayer


class QuantizedExperts(Mixture, QuantizedLayer):
    _mp_may_be_int4 = True

    @property
    def _mp_transposed(self) -> bool:  # type: ignore[override]
        return bool(self.is_transposed)

    def _mp_compute(self, input: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return self._mp_mix(self._mp_multiply, input, indices, weights, output_dtype(input))

    def _mp_multiply(self, name: str, input: Tensor, indices: Tensor, *options: Any) -> Tensor:
        stored, scheme = self._mp_stored(name), self._mp_frozen[name].scheme
        if stored.order is not None:
            order = stored.order[indices.clamp(0, stored.experts - 1)].long()
            input = (
                (input if input.dim() == 3 else input[:, None]).expand(order.shape).gather(2, order)
            )
        weight = stored.held, stored.scales
        return grouped_frozen(
            input, *weight, indices, scheme, stored.experts, stored.plain_shape, *options
        )
