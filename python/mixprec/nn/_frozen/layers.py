"""Layers whose weights are frozen at 8 bits. No region changes how they multiply."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling

from mixprec._autocast import output_dtype
from mixprec._ops.frozen import Scheme, frozen_convolution, frozen_linear
from mixprec.nn._convolution import padded_for, transposed_geometry
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._linear import map_rows


def multiply_rows(
    input: Tensor, stored: Stored, scheme: Scheme, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if input.is_nested:
        return map_rows(input, lambda rows: multiply_rows(rows, stored, scheme, bias, dtype))
    if stored.column_scales is None or stored.column_means is None:
        return frozen_linear(input, stored.codes, stored.scales, bias, scheme, dtype)
    if input.shape[-1:] != stored.column_scales.shape or not input.is_floating_point():
        frozen_linear(input, stored.codes, stored.scales, bias, scheme, dtype)  # It raises.
    scaled = input * stored.column_scales
    output = frozen_linear(scaled, stored.codes, stored.scales, bias, scheme, torch.float32)
    common = (input * stored.column_means).sum(-1, keepdim=True)
    return output.add_(common).to(dtype)


class _Product(QuantizedLayer):
    def _mp_multiply(self, input: Tensor) -> Tensor:
        """`_mp_forward` of a Linear, with the usual call spelt out to spare five Python frames."""
        own: Any = self._parameters
        stored = None if is_dynamo_compiling() else getattr(own.get("weight"), "stored", None)
        if (
            type(input) is Tensor
            and stored is not None
            and stored.column_scales is None
            and "bias" in own
            and "_mp_run" not in self.__dict__  # where `report` puts its meter
            and not (_len_torch_function_stack() or input.is_nested or _is_tracing())
        ):
            scheme, dtype = self._mp_frozen["weight"].scheme, output_dtype(input)
            try:
                return frozen_linear(input, stored.codes, stored.scales, own["bias"], scheme, dtype)
            except TypeError:  # Asking for the layout first would slow every call.
                if input.layout is torch.strided:
                    raise
        return self._mp_forward(input)

    def _mp_compute(self, input: Tensor) -> Tensor:
        scheme = self._mp_frozen["weight"].scheme
        return multiply_rows(input, self._mp_stored(), scheme, self._mp_bias(), output_dtype(input))

    def _mp_bias(self) -> Tensor | None:
        if "bias" in self._parameters:
            return self._parameters["bias"]
        return self.bias


class QuantizedLinear(_Product, torch.nn.Linear):
    _mp_operators = ("linear",)

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_multiply(input)


class QuantizedTransposedLinear(_Product):
    """The mixin for Hugging Face's ``Conv1D``."""

    _mp_operators = ("addmm",)
    _mp_transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return self._mp_multiply(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._mp_describe_setting()})"


class QuantizedEmbedding(_Product, torch.nn.Embedding):
    _mp_operators = ("embedding",)

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_compute(self, input: Tensor) -> Tensor:
        return self._mp_stored().rows(input).to(self._parameters["weight"].dtype)  # type: ignore[union-attr]

    def _mp_weights_only_reason(self) -> str:
        return "it looks rows up"


class _AnyConvolution(_Product, torch.nn.modules.conv._ConvNd):
    def _mp_convolve(self, input: Tensor, **geometry: Any) -> Tensor:
        frozen, stored = self._mp_frozen["weight"], self._mp_stored()
        operands = input, stored.codes, stored.scales, self._mp_bias()
        return frozen_convolution(*operands, frozen.scheme, output_dtype(input), **geometry)

    def _mp_weights_only_reason(self) -> str | None:
        codes = self._mp_stored().codes
        if codes.dtype != torch.int8:
            return None
        if self.transposed:
            return "transposed convolutions have no int8 kernel"
        depthwise = self.groups > 1 and codes.shape[1] == 1
        return "a depthwise sum is too short to repay rounding the input" if depthwise else None


class _Convolution(_AnyConvolution):
    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_compute(self, input: Tensor) -> Tensor:
        input, padding = padded_for(self, input)
        return self._mp_convolve(
            input, stride=self.stride, padding=padding, dilation=self.dilation, groups=self.groups
        )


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
