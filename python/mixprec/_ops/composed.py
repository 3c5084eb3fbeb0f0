"""Bilinear layers whose passes are put together here, from a cast and a product each."""

from abc import abstractmethod

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import (
    BF16_WEIGHT_GRADIENT,
    DTYPES,
    EXACT,
    FORWARD_FORMAT,
    FP8_DTYPES,
    GRADIENT_FORMAT,
    Settings,
    copy_dtype,
    with_records,
)
from mixprec._ops.bilinear import Bilinear, Geometry, Scales
from mixprec._ops.products import Operand

_INPUT, _WEIGHT, _GRADIENT = range(3)
_BF16 = DTYPES.index(torch.bfloat16)


def _round(
    tensor: Tensor,
    role: int,
    settings: Settings,
    history: Tensor | None = None,
    given_scale: Tensor | None = None,
    copy: Tensor | None = None,
) -> Operand:
    format = settings[GRADIENT_FORMAT if role == _GRADIENT else FORWARD_FORMAT]
    if copy is None and DTYPES[format] not in FP8_DTYPES:
        return Operand(tensor, format)
    threads = torch.get_num_threads()
    scale = _C.choose_scale(tensor, role, settings, history, given_scale, copy, threads)
    return Operand(tensor if copy is None else copy, format, scale)


def _round_again(tensor: Tensor, role: int, settings: Settings, scales: Scales | None) -> Operand:
    if scales is None:
        return _round(tensor, role, settings)
    return Operand(tensor, settings[FORWARD_FORMAT], scales[role])


class Composed(Bilinear):
    """Subclasses supply the three products."""

    @abstractmethod
    def arrange(self, tensor: Tensor, geometry: Geometry) -> Tensor:
        """Any operand, dense and in a layout that the products can read."""

    @abstractmethod
    def forward_product(
        self,
        input: Operand,
        weight: Operand,
        bias: Tensor | None,
        result: Tensor,
        geometry: Geometry,
        exact: bool,
    ) -> None: ...

    @abstractmethod
    def input_product(
        self, gradient: Operand, weight: Operand, result: Tensor, geometry: Geometry, exact: bool
    ) -> None: ...

    @abstractmethod
    def weight_product(
        self, gradient: Operand, input: Operand, result: Tensor, geometry: Geometry, exact: bool
    ) -> None: ...

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(self.arrange(input, geometry), dtype=dtype)

    def run_forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        weight_scale: Tensor | None,
        history: Tensor | None,
        settings: Settings,
        geometry: Geometry,
        dtype: torch.dtype,
        copies: bool,
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight = self.arrange(input, geometry), self.arrange(weight, geometry)
        output = self.new_output(input, weight, geometry, dtype)
        copy = used_copy = self.new_copy(input, geometry, copy_dtype(settings)) if copies else None
        if copy is not None and settings[BF16_WEIGHT_GRADIENT]:
            copy.copy_(input)
            used_copy = None
        if input.numel() == 0:
            settings = with_records(settings, False)
        x = _round(input, _INPUT, settings, history, input_scale, used_copy)
        w = _round(weight, _WEIGHT, settings, history, weight_scale)
        bias = None if bias is None else bias.contiguous()
        self.forward_product(x, w, bias, output, geometry, bool(settings[EXACT]))
        return output, copy, (x.scale, w.scale)

    def run_backward(
        self,
        gradient: Tensor,
        input: Tensor | None,
        weight: Tensor,
        scales: Scales | None,
        history: Tensor | None,
        settings: Settings,
        geometry: Geometry,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
    ) -> None:
        exact = bool(settings[EXACT])
        g = _round(self.arrange(gradient, geometry), _GRADIENT, settings, history)
        if input_gradient is not None:
            w = _round_again(self.arrange(weight, geometry), _WEIGHT, settings, scales)
            self.input_product(g, w, input_gradient, geometry, exact)
        if weight_gradient is not None:
            assert input is not None
            input = self.arrange(input, geometry)
            if settings[BF16_WEIGHT_GRADIENT] and input.dtype not in FP8_DTYPES:
                g, x = Operand(g.tensor, _BF16), Operand(input, _BF16)
            else:
                x = _round_again(input, _INPUT, settings, scales)
            self.weight_product(g, x, weight_gradient, geometry, exact)
