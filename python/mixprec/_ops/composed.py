"""Products whose passes run in Python: each chooses its operands' scales, and then multiplies."""

from abc import abstractmethod

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import DTYPES, FP8_DTYPES, KernelSettings
from mixprec._ops.bilinear import Bilinear, BilinearCall, Geometry, Operands, Saved, Scales
from mixprec._ops.gemm import Operand
from mixprec._ops.history import GRADIENT, INPUT, WEIGHT

_BF16 = DTYPES.index(torch.bfloat16)


def _round(
    tensor: Tensor,
    role: int,
    settings: KernelSettings,
    history: Tensor | None = None,
    given_scale: Tensor | None = None,
    copy: Tensor | None = None,
) -> Operand:
    format = settings.gradient_format if role == GRADIENT else settings.forward_format
    if copy is None and DTYPES[format] not in FP8_DTYPES:
        return Operand(tensor, format)
    threads = torch.get_num_threads()
    scale = _C.choose_scale(tensor, role, settings, history, given_scale, copy, threads)
    return Operand(tensor if copy is None else copy, format, scale)


def _round_again(
    tensor: Tensor, role: int, settings: KernelSettings, scales: Scales | None
) -> Operand:
    if scales is None:
        return _round(tensor, role, settings)
    return Operand(tensor, settings.forward_format, scales[role])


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
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        input, weight, bias, input_scale, weight_scale, history = operands
        settings, geometry = call.settings, call.geometry
        input, weight = self.arrange(input, geometry), self.arrange(weight, geometry)
        output = self.new_output(input, weight, geometry, call.dtype)
        copy = used_copy = self.new_copy(input, geometry, settings.copy_dtype()) if copies else None
        if copy is not None and settings.bf16_weight_gradient:
            copy.copy_(input)
            used_copy = None
        if input.numel() == 0:
            settings = settings.with_notes(False)
        x = _round(input, INPUT, settings, history, input_scale, used_copy)
        w = _round(weight, WEIGHT, settings, history, weight_scale)
        bias = None if bias is None else bias.contiguous()
        self.forward_product(x, w, bias, output, geometry, bool(settings.exact))
        return output, copy, (x.scale, w.scale)

    def fill_gradients(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
    ) -> None:
        input, weight, scales, history = saved
        settings, geometry = call.settings, call.geometry
        exact = bool(settings.exact)
        g = _round(self.arrange(gradient, geometry), GRADIENT, settings, history)
        if input_gradient is not None:
            w = _round_again(self.arrange(weight, geometry), WEIGHT, settings, scales)
            self.input_product(g, w, input_gradient, geometry, exact)
        if weight_gradient is not None:
            assert input is not None
            input = self.arrange(input, geometry)
            if settings.bf16_weight_gradient and input.dtype not in FP8_DTYPES:
                g, x = Operand(g.tensor, _BF16), Operand(input, _BF16)
            else:
                x = _round_again(input, INPUT, settings, scales)
            self.weight_product(g, x, weight_gradient, geometry, exact)
