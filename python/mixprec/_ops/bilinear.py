"""What every layer that multiplies an input by a weight has in common: two opaque operators.

Both take the layer's amax history and raise its pending maxima without declaring it. Nothing in
a graph reads those, and a maximum may be repeated or reordered, so compilers need not know.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._core.numerics import FP8_DTYPES, Settings, copy_dtype, with_thread_exact
from mixprec._ops.library import define_kernel

Geometry = Sequence[int]
Scales = tuple[float, float]  # of input and weight


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FP8_DTYPES else dtype


class Call:
    """All that is not a tensor in one call of a layer. torch.func would take a tuple apart."""

    def __init__(
        self, layer: "Bilinear", settings: Settings, geometry: Geometry, dtype: torch.dtype
    ) -> None:
        self.layer, self.settings, self.geometry, self.dtype = layer, settings, geometry, dtype


class Bilinear(ABC):
    """A kind of layer. Subclasses give its shapes and call its kernels."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.forward_operator = define_kernel(
            f"_{name}_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? input_scale,"
            " Tensor? weight_scale, Tensor? history, int[] settings, SymInt[] geometry,"
            " ScalarType dtype, bool copies) -> (Tensor, Tensor, Tensor)",
            self._forward_kernel,
            self._forward_shapes,
        )
        self.backward_operator = define_kernel(
            f"_{name}_backward(Tensor gradient, Tensor? input, Tensor weight, Tensor? scales,"
            " Tensor? history, int[] settings, SymInt[] geometry, ScalarType input_dtype,"
            " bool for_input, bool for_weight) -> (Tensor, Tensor)",
            self._backward_kernel,
            self._backward_shapes,
        )

    def geometry(self, input: Tensor, weight: Tensor, options: Sequence[int]) -> Geometry:
        """Options hold no size of an operand, so a recorded call still takes other shapes."""
        return options

    @abstractmethod
    def new_output(
        self, input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor: ...

    @abstractmethod
    def new_input(
        self, like: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype
    ) -> Tensor:
        """An unfilled input gradient, given the output's gradient."""

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        """Room for the rounded input that the backward pass keeps."""
        return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)

    def restore(self, copy: Tensor, scale: Tensor, call: Call) -> Tensor:
        """The values that the copy stands for, in float32."""
        return copy.float() * scale if copy.dtype in FP8_DTYPES else copy.float()

    @abstractmethod
    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        """The sum of the unrounded gradient, in float32."""

    @abstractmethod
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
        """The output, the rounded input if ``copies``, and the scales."""

    @abstractmethod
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
    ) -> None: ...

    def _forward_shapes(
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
    ) -> tuple[Tensor, Tensor, Tensor]:
        output = self.new_output(input, weight, geometry, dtype)
        copy = (
            self.new_copy(input, geometry, copy_dtype(settings)) if copies else input.new_empty(0)
        )
        return output, copy, input.new_empty(2, dtype=torch.float32)

    def _forward_kernel(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        rest: tuple[Any, ...] = (*arguments[:6], with_thread_exact(arguments[6]), *arguments[7:])
        output, copy, scales = self.run_forward(*rest)
        return (
            output,
            arguments[0].new_empty(0) if copy is None else copy,
            output.new_tensor(scales, dtype=torch.float32),
        )

    def _backward_shapes(
        self,
        gradient: Tensor,
        input: Tensor | None,
        weight: Tensor,
        scales: Tensor | None,
        history: Tensor | None,
        settings: Settings,
        geometry: Geometry,
        input_dtype: torch.dtype,
        for_input: bool,
        for_weight: bool,
    ) -> tuple[Tensor, Tensor]:
        return (
            self.new_input(gradient, weight, geometry, float_dtype(input_dtype))
            if for_input
            else gradient.new_empty(0),
            self.new_weight(weight, geometry, float_dtype(weight.dtype))
            if for_weight
            else gradient.new_empty(0),
        )

    def _backward_kernel(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        scales = None if arguments[3] is None else tuple(arguments[3].tolist())
        return self.backward(*arguments[:3], scales, *arguments[4:])

    def backward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """The backward operator without the dispatcher, and with the scales as floats."""
        gradient, input, weight, scales, history, settings, geometry = arguments[:7]
        input_dtype, for_input, for_weight = arguments[7:]
        input_gradient, weight_gradient = self._backward_shapes(*arguments)
        self.run_backward(
            gradient,
            input,
            weight,
            scales,
            history,
            with_thread_exact(settings, backward=True),
            geometry,
            input_gradient if for_input else None,
            weight_gradient if for_weight else None,
        )
        # The gradient of an operand given in fp8 is that of its stored value.
        if scales is not None and input_dtype in FP8_DTYPES:
            input_gradient *= scales[0]
        if scales is not None and weight.dtype in FP8_DTYPES:
            weight_gradient *= scales[1]
        return input_gradient, weight_gradient
