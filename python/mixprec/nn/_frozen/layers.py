"""Layers whose weights are frozen at 8 bits, or at 4. No region changes how they multiply."""

from typing import Any

import torch
from torch import Tensor

from mixprec._autocast import output_dtype
from mixprec._compile.leaves import call_leaf
from mixprec._ops.conv_geometry import conv_options
from mixprec._ops.frozen import Scheme, frozen_convolution, frozen_linear, why_weights_only
from mixprec._torch.modules import AnyConvolution
from mixprec.nn._convolution import padded_for, transposed_geometry
from mixprec.nn._frozen.base import QuantizedLayer, stored_of
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._linear import map_rows


def multiply_rows(
    input: Tensor, stored: Stored, scheme: Scheme, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """``input`` times a frozen matrix. A tied head's terms for each column apply to the input."""
    if input.is_nested:
        return map_rows(input, lambda rows: multiply_rows(rows, stored, scheme, bias, dtype))
    held, scales, shape, checked = stored.held, stored.scales, stored.plain_shape, stored.checked
    if stored.order is not None and input.shape[-1:] == stored.order.shape[1:]:
        input = input.index_select(-1, stored.order[0])
    if stored.column_scales is None or stored.column_means is None:
        return frozen_linear(input, held, scales, bias, scheme, dtype, shape, checked)
    if input.shape[-1:] != stored.column_scales.shape or not input.is_floating_point():
        frozen_linear(input, held, scales, bias, scheme, dtype, shape)  # It explains why.
    common = (input * stored.column_means).sum(-1, keepdim=True)
    scaled = input * stored.column_scales
    output = frozen_linear(scaled, held, scales, bias, scheme, torch.float32, shape, checked)
    return output.add_(common).to(dtype)


class _FullyConnected(QuantizedLayer):
    _mp_may_be_int4 = True

    def _mp_compute(self, input: Tensor) -> Tensor:
        own: Any = self._parameters  # Module.__getattr__ is slow.
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        scheme = self._mp_frozen["weight"].scheme
        return multiply_rows(input, stored_of(own["weight"]), scheme, bias, output_dtype(input))

    def _mp_call_leaf(self, input: Tensor, key: int, shape: tuple[int, ...]) -> Tensor:
        return call_leaf(input, key, shape, (), output_dtype(input))


class QuantizedLinear(_FullyConnected, torch.nn.Linear):
    _mp_operators = ("linear",)

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)


class QuantizedTransposedLinear(_FullyConnected):
    """The mixin for Hugging Face's ``Conv1D``."""

    _mp_operators = ("addmm",)
    _mp_transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return self._mp_forward(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._mp_describe_setting()})"


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):
    _mp_operators = ("embedding",)

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_compute(self, input: Tensor) -> Tensor:
        return self._mp_stored().rows(input).to(self._parameters["weight"].dtype)  # type: ignore[union-attr]

    def _mp_weights_only_reason(self) -> str:
        return "it looks rows up"

    def _mp_hold_weights(self) -> None:
        """It reads either layout, so a head that is tied to it chooses."""


class _AnyConvolution(QuantizedLayer, AnyConvolution):
    def _mp_convolve(self, input: Tensor, **geometry: Any) -> Tensor:
        frozen, stored = self._mp_frozen["weight"], self._mp_stored()
        operands = input, stored.held, stored.scales, self.bias, frozen.scheme
        return frozen_convolution(*operands, output_dtype(input), stored.plain_shape, **geometry)

    def _mp_weights_only_reason(self) -> str | None:
        stored = self._mp_stored()
        is_int8 = stored.held.dtype is torch.int8
        return why_weights_only(stored.shape, self.transposed, self.groups) if is_int8 else None


class _Convolution(_AnyConvolution):
    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_compute(self, input: Tensor) -> Tensor:
        input, padding = padded_for(self, input)
        return self._mp_convolve(
            input, stride=self.stride, padding=padding, dilation=self.dilation, groups=self.groups
        )

    def _mp_call_leaf(self, input: Tensor, key: int, shape: tuple[int, ...]) -> Tensor:
        if input.dim() != len(shape):
            return self._mp_compute(input)
        input, padding = padded_for(self, input)
        steps = self.stride, padding, self.dilation
        options = conv_options(len(shape) - 2, *steps, self.groups, False, 0)
        return call_leaf(input, key, shape, options, output_dtype(input))


class _TransposedConvolution(_AnyConvolution):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self._mp_forward(input, output_size)

    def _mp_compute(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        geometry = transposed_geometry(self, input, output_size)
        return self._mp_convolve(input, transposed=True, **geometry)


class QuantizedConv1d(_Convolution, torch.nn.Conv1d):
    _mp_operators = ("conv1d",)


class QuantizedConv2d(_Convolution, torch.nn.Conv2d):
    _mp_operators = ("conv2d",)


class QuantizedConv3d(_Convolution, torch.nn.Conv3d):
    _mp_operators = ("conv3d",)


class QuantizedConvTranspose1d(_TransposedConvolution, torch.nn.ConvTranspose1d):
    _mp_operators = ("conv_transpose1d",)


class QuantizedConvTranspose2d(_TransposedConvolution, torch.nn.ConvTranspose2d):
    _mp_operators = ("conv_transpose2d",)


class QuantizedConvTranspose3d(_TransposedConvolution, torch.nn.ConvTranspose3d):
    _mp_operators = ("conv_transpose3d",)
