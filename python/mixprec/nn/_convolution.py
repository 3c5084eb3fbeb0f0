"""Converted convolutions and transposed convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixprec._core.numerics import BF16, Numerics, Precision
from mixprec._core.recipes import AnyRecipe, BlockScaling
from mixprec._ops import convolution
from mixprec._torch.modules import CONVOLUTION_METHOD, PAD_WIDTHS, AnyConvolution, output_padding
from mixprec.nn._layer import ConvertedLayer, check_parameter_dtype, float_or_none

_Size = int | Sequence[int]


def padded_for(layer: Any, input: Tensor) -> tuple[Tensor, _Size | str]:
    """The input with any padding but zeros applied, and the zeros that are still to add."""
    if layer.padding_mode == "zeros":
        return input, layer.padding
    return F.pad(input, getattr(layer, PAD_WIDTHS), mode=layer.padding_mode), 0


def transposed_geometry(layer: Any, input: Tensor, output_size: list[int] | None) -> dict[str, Any]:
    if layer.padding_mode != "zeros":
        raise ValueError(f"padding_mode must be 'zeros', got {layer.padding_mode!r}")
    return {
        "stride": layer.stride,
        "padding": layer.padding,
        "output_padding": output_padding(layer, input, output_size),
        "dilation": layer.dilation,
        "groups": layer.groups,
    }


class _AnyConvolution(ConvertedLayer, AnyConvolution):
    def _mp_runs_in(self, numerics: Numerics) -> Numerics:
        return BF16 if numerics.precision == "int8" else numerics

    def _mp_remark(self, numerics: Numerics, *arguments: Any) -> str | None:
        if numerics.precision == "int8":
            return "runs in bf16: only Linear layers train in int8"
        if isinstance(numerics.recipe, BlockScaling):
            return "one scale per tensor: only Linear layers use blocks"
        return None


class _Convolution(_AnyConvolution):
    _mp_replaced_methods = ("forward", CONVOLUTION_METHOD)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size | str = 0,
        dilation: _Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "bf16",
        recipe: AnyRecipe | None = None,
    ) -> None:
        check_parameter_dtype(dtype)
        shape = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(
            *shape, bias, padding_mode, device, dtype, precision=precision, recipe=recipe
        )

    def forward(self, input: Tensor) -> Tensor:
        return self._mp_forward(input)

    def _mp_multiply(
        self, input: Tensor, numerics: Numerics, out_dtype: torch.dtype, history: Tensor | None
    ) -> Tensor:
        input, padding = padded_for(self, input)
        return convolution(
            input,
            self.weight,
            self.bias,
            numerics,
            out_dtype,
            history,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
        )

    def _mp_multiply_in_fp32(self, input: Tensor) -> Tensor:
        stock = getattr(self, CONVOLUTION_METHOD)
        return stock(input.float(), self.weight.float(), float_or_none(self.bias))


class _TransposedConvolution(_AnyConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size = 0,
        output_padding: _Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Size = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "bf16",
        recipe: AnyRecipe | None = None,
    ) -> None:
        check_parameter_dtype(dtype)
        shape = (in_channels, out_channels, kernel_size, stride, padding, output_padding, groups)
        super().__init__(
            *shape, bias, dilation, padding_mode, device, dtype, precision=precision, recipe=recipe
        )

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self._mp_forward(input, output_size)

    def _mp_multiply(
        self,
        input: Tensor,
        numerics: Numerics,
        out_dtype: torch.dtype,
        history: Tensor | None,
        output_size: list[int] | None,
    ) -> Tensor:
        geometry = transposed_geometry(self, input, output_size)
        return convolution(
            input, self.weight, self.bias, numerics, out_dtype, history, transposed=True, **geometry
        )

    def _mp_multiply_in_fp32(self, input: Tensor, output_size: list[int] | None) -> Tensor:
        stock = getattr(F, f"conv_transpose{len(self.kernel_size)}d")
        geometry = transposed_geometry(self, input, output_size)
        return stock(input.float(), self.weight.float(), float_or_none(self.bias), **geometry)


# Each names its `__init__`, or `inspect` in early Python 3.11 would show that of `__new__`.
class Conv1d(_Convolution, torch.nn.Conv1d):
    """A ``torch.nn.Conv1d`` that multiplies in ``precision``."""

    _mp_operators = ("conv1d",)
    __init__ = _Convolution.__init__


class Conv2d(_Convolution, torch.nn.Conv2d):
    """A ``torch.nn.Conv2d`` that multiplies in ``precision``."""

    _mp_operators = ("conv2d",)
    __init__ = _Convolution.__init__


class Conv3d(_Convolution, torch.nn.Conv3d):
    """A ``torch.nn.Conv3d`` that multiplies in ``precision``."""

    _mp_operators = ("conv3d",)
    __init__ = _Convolution.__init__


class ConvTranspose1d(_TransposedConvolution, torch.nn.ConvTranspose1d):
    """A ``torch.nn.ConvTranspose1d`` that multiplies in ``precision``."""

    _mp_operators = ("conv_transpose1d",)
    __init__ = _TransposedConvolution.__init__


class ConvTranspose2d(_TransposedConvolution, torch.nn.ConvTranspose2d):
    """A ``torch.nn.ConvTranspose2d`` that multiplies in ``precision``."""

    _mp_operators = ("conv_transpose2d",)
    __init__ = _TransposedConvolution.__init__


class ConvTranspose3d(_TransposedConvolution, torch.nn.ConvTranspose3d):
    """A ``torch.nn.ConvTranspose3d`` that multiplies in ``precision``."""

    _mp_operators = ("conv_transpose3d",)
    __init__ = _TransposedConvolution.__init__
