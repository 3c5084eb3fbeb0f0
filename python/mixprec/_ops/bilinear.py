"""What all products of an input and a weight share: a forward and a backward operator.

Compilers do not look into these two, and neither changes its arguments. A call that skips the
dispatcher has the kernel note amax values as it rounds. Any other notes them with an operator of
its own, before the product.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec._core.numerics import FP8_DTYPES, KernelSettings, with_thread_exact
from mixprec._ops.history import dispatch_note_amax
from mixprec._ops.library import define_kernel
from mixprec._ops.recycling import recycled

# The sizes that a kind of product needs beside its tensors, as an operator's list of integers.
Geometry = Sequence[int]
Scales = tuple[float, float]  # of the input and the weight


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FP8_DTYPES else dtype


class Operands(NamedTuple):
    """The tensors of a forward pass, in the order of the operators' schemas."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    input_scale: Tensor | None = None
    weight_scale: Tensor | None = None
    history: Tensor | None = None


class Saved(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    input: Tensor | None  # or its rounded copy; only the weight's gradient needs it
    weight: Tensor
    # Floats for a kernel, and a tensor for an operator. Without them, operands are scaled afresh.
    scales: Any = None
    history: Tensor | None = None


class BilinearCall:
    """All of a call that is not a tensor. It is no tuple, since torch.func takes those apart."""

    def __init__(
        self, kind: "Bilinear", settings: KernelSettings, geometry: Geometry, dtype: torch.dtype
    ) -> None:
        self.kind = kind
        self.settings = settings
        self.geometry = geometry
        self.dtype = dtype  # of the output


class Bilinear(ABC):
    """A kind of product. Subclasses give its shapes and call its kernels."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._forward_operator = define_kernel(
            f"_{name}_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? input_scale,"
            " Tensor? weight_scale, Tensor? history, int[] settings, SymInt[] geometry,"
            " ScalarType dtype, bool copies) -> (Tensor, Tensor, Tensor)",
            self._forward_kernel,
            self._forward_shapes,
        )
        self._backward_operator = define_kernel(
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

    @abstractmethod
    def new_weight(self, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor: ...

    def needs_copy(self, input: Tensor, call: BilinearCall) -> bool:
        """Whether a rounded copy would be smaller than the input."""
        dtype = input.dtype
        return dtype is torch.float32 or dtype not in (call.settings.copy_dtype(), *FP8_DTYPES)

    def new_copy(self, input: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        """An unfilled tensor for the rounded input that the backward pass keeps."""
        return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)

    def restore(self, copy: Tensor, scale: Tensor, call: BilinearCall) -> Tensor:
        """The values that the copy stands for, in float32."""
        return copy.float() * scale if copy.dtype in FP8_DTYPES else copy.float()

    @abstractmethod
    def bias_gradient(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        """The sum of the unrounded gradient, in float32."""

    @abstractmethod
    def run_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor | None, Scales]:
        """The output, the rounded input if ``copies``, and the scales."""

    @abstractmethod
    def fill_gradients(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_gradient: Tensor | None,
        weight_gradient: Tensor | None,
        for_bias: bool,
    ) -> Tensor | None:
        """Returns `bias_gradient` if ``for_bias``. It can share a pass with the rounding."""

    def run_backward(
        self,
        gradient: Tensor,
        saved: Saved,
        call: BilinearCall,
        input_dtype: torch.dtype,
        for_input: bool,
        for_weight: bool,
        for_bias: bool = False,
    ) -> tuple[Tensor | None, ...]:
        """The gradients of the input, the weight and the bias, for those that are asked for."""
        weight, geometry = saved.weight, call.geometry
        gradients = self._new_gradients(
            gradient, weight, geometry, input_dtype, for_input, for_weight
        )
        for result in gradients:
            if result is not None:
                recycled(result)
        settings = with_thread_exact(call.settings, backward=True)
        if settings is not call.settings:
            call = BilinearCall(self, settings, geometry, call.dtype)
        of_bias = self.fill_gradients(gradient, saved, call, *gradients, for_bias)
        # The gradient of an operand that was given in fp8 is that of its stored value.
        for result, dtype, scale in zip(
            gradients, (input_dtype, weight.dtype), saved.scales or (), strict=False
        ):
            if result is not None and dtype in FP8_DTYPES:
                result *= scale
        return *gradients, of_bias

    def dispatch_forward(
        self, operands: Operands, call: BilinearCall, copies: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`run_forward` through the dispatcher. An empty tensor stands for no copy."""
        *tensors, history = operands
        if history is not None and call.settings.notes_amax:
            history = dispatch_note_amax(history, operands.input, operands.weight, None)
        settings = list(call.settings)
        return self._forward_operator(
            *tensors, history, settings, call.geometry, call.dtype, copies
        )

    def dispatch_backward(
        self, gradient: Tensor, saved: Saved, call: BilinearCall, *wanted: Any
    ) -> tuple[Tensor, Tensor]:
        """`run_backward` through the dispatcher. An empty tensor stands for no gradient."""
        *tensors, history = saved
        if history is not None and call.settings.notes_amax:
            history = dispatch_note_amax(history, None, None, gradient)
        settings = list(call.settings)
        return self._backward_operator(
            gradient, *tensors, history, settings, call.geometry, *wanted
        )

    def _new_gradients(
        self,
        gradient: Tensor,
        weight: Tensor,
        geometry: Geometry,
        input_dtype: torch.dtype,
        for_input: bool,
        for_weight: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        input_dtype, weight_dtype = float_dtype(input_dtype), float_dtype(weight.dtype)
        return (
            self.new_input(gradient, weight, geometry, input_dtype) if for_input else None,
            self.new_weight(weight, geometry, weight_dtype) if for_weight else None,
        )

    def _operator_call(
        self, settings: Sequence[int], geometry: Geometry, dtype: torch.dtype
    ) -> BilinearCall:
        read_only = KernelSettings(*settings).with_notes(False)
        return BilinearCall(self, with_thread_exact(read_only), geometry, dtype)

    def _forward_shapes(self, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *_, settings, geometry, dtype, copies = rest
        copy_dtype = KernelSettings(*settings).copy_dtype()
        copy = self.new_copy(input, geometry, copy_dtype) if copies else input.new_empty(0)
        output = self.new_output(input, weight, geometry, dtype)
        return output, copy, input.new_empty(2, dtype=torch.float32)

    def _forward_kernel(self, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *tensors, settings, geometry, dtype, copies = rest
        call = self._operator_call(settings, geometry, dtype)
        output, copy, scales = self.run_forward(Operands(input, *tensors), call, copies)
        return output, *_or_empty(input, copy), output.new_tensor(scales, dtype=torch.float32)

    def _backward_shapes(self, gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        _input, weight, _scales, _history, _settings, geometry, *wanted = rest
        return _or_empty(gradient, *self._new_gradients(gradient, weight, geometry, *wanted))

    def _backward_kernel(self, gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        input, weight, scales, history, settings, geometry, *wanted = rest
        saved = Saved(input, weight, None if scales is None else scales.tolist(), history)
        call = self._operator_call(settings, geometry, gradient.dtype)
        return _or_empty(gradient, *self.run_backward(gradient, saved, call, *wanted)[:2])


def _or_empty(like: Tensor, *results: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)
