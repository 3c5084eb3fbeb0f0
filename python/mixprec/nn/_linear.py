"""Converted fully connected layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixprec._core.numerics import Numerics, Precision
from mixprec._core.recipes import AnyRecipe
from mixprec._ops import linear
from mixprec._torch.tensors import ragged_dim
from mixprec.nn._layer import ConvertedLayer, check_parameter_dtype, float_or_none


class Linear(ConvertedLayer, torch.nn.Linear):
    """A ``torch.nn.Linear`` that multiplies in ``precision``. Parameters keep their dtype."""

    _mp_operators = ("linear",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "bf16",
        recipe: AnyRecipe | None = None,
    ) -> None:
        check_parameter_dtype(dtype)
        super().__init__(
            in_features, out_features, bias, device, dtype, precision=precision, recipe=recipe
        )

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_multiply(
        self, input: Tensor, numerics: Numerics, out_dtype: torch.dtype, history: Tensor | None
    ) -> Tensor:
        if input.is_nested:
            return map_rows(
                input, lambda rows: self._mp_multiply(rows, numerics, out_dtype, history)
            )
        own: Any = self._parameters  # Module.__getattr__ is slow.
        if "weight" in own and "bias" in own:
            return linear(input, own["weight"], own["bias"], numerics, out_dtype, history)
        return linear(input, self.weight, self.bias, numerics, out_dtype, history)

    def _mp_multiply_in_fp32(self, input: Tensor) -> Tensor:
        return fp32_linear(input, self.weight, self.bias)


class TransposedLinear(ConvertedLayer):
    """The mixin for Hugging Face's ``Conv1D``: a Linear whose weight is [in, out]."""

    weight: Tensor
    bias: Tensor

    _mp_operators = ("addmm",)

    def forward(self, x: Tensor) -> Tensor:
        return self._mp_forward(x)

    def _mp_multiply(
        self, input: Tensor, numerics: Numerics, out_dtype: torch.dtype, history: Tensor | None
    ) -> Tensor:
        return linear(input, self.weight.t(), self.bias, numerics, out_dtype, history)

    def _mp_multiply_in_fp32(self, input: Tensor) -> Tensor:
        return fp32_linear(input, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._mp_describe_setting()})"


def fp32_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(input.float(), weight.float(), float_or_none(bias))


def map_rows(nested: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply ``function`` once to all rows of a nested tensor, so that they share one scale."""
    if nested.layout == torch.jagged:
        jagged: Any = nested
        if jagged.lengths() is not None:
            raise ValueError("input is a nested tensor with holes; call .contiguous() on it")
        return torch.nested.nested_tensor_from_jagged(
            function(jagged.values()), jagged.offsets(), jagged_dim=ragged_dim(jagged)
        )
    parts = nested.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    outputs = function(torch.cat(rows)).split([len(part) for part in rows])
    return torch.nested.as_nested_tensor(
        [
            out.view(*part.shape[:-1], out.shape[-1])
            for out, part in zip(outputs, parts, strict=True)
        ]
    )
