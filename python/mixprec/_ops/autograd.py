"""Gradients for bilinear layers: one function each for eager mode, compilers and torch.func."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mixprec._ops.bilinear import Bilinear, Geometry
from mixprec._ops.numerics import FP8_DTYPES, Settings, forward_dtype, is_scaled

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_GRADIENTS = (None,) * 4


class Call:
    """All that is not a tensor in one call of a layer. torch.func would take a tuple apart."""

    def __init__(
        self, layer: Bilinear, settings: Settings, geometry: Geometry, dtype: torch.dtype
    ) -> None:
        self.layer, self.settings, self.geometry, self.dtype = layer, settings, geometry, dtype


def is_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing needs to see the call, so that it may skip the dispatcher's 5 us."""
    return (
        not torch.compiler.is_compiling()
        and type(input) in _PLAIN_TYPES
        and type(weight) in _PLAIN_TYPES
        and (bias is None or type(bias) in _PLAIN_TYPES)
        and input.is_cpu
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch._C._is_tracing()
        and not torch.autograd.profiler._is_profiler_enabled
        and not input.is_neg()
        and not weight.is_neg()
    )


def apply(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    history: Tensor | None,
    call: Call,
) -> Tensor:
    """Runs a layer whose arguments have been checked."""
    operands = (input, weight, bias, input_scale, weight_scale, history)
    layer, settings, geometry, dtype = call.layer, call.settings, call.geometry, call.dtype
    needs_gradient = torch.is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if is_plain(input, weight, bias):
        if needs_gradient:
            return _Eager.apply(*operands, call, True)[0]
        output = layer.new_output(input, weight, geometry, dtype)
        layer.run_forward(*operands, settings, geometry, output, None, None)
        return output
    compiling = torch.compiler.is_compiling()
    if not compiling and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    ):
        return _Transformable.apply(*operands, call)[0]
    if not needs_gradient:
        return layer.forward_operator(*operands, settings, geometry, dtype, False)[0]
    if compiling:
        return _Compiled.apply(*operands, call)
    return _Eager.apply(*operands, call, False)[0]


def _needs_copy(input: Tensor, settings: Settings) -> bool:
    return input.dtype not in FP8_DTYPES and input.dtype != forward_dtype(settings)


def _remember(ctx: Any, input: Tensor, history: Tensor | None, call: Call) -> None:
    # The history is not saved for backward: a hook that moves saved tensors would copy it.
    ctx.call, ctx.history, ctx.input_dtype = call, history, input.dtype


def _gradients(
    ctx: Any, run: Any, gradient: Tensor, input: Tensor | None, weight: Tensor, scales: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
    operands = (gradient, input, weight, scales, ctx.history)
    gradients = run(*operands, ctx.call, ctx.input_dtype, for_input, for_weight)
    return (
        gradients[0] if for_input else None,
        gradients[1] if for_weight else None,
        ctx.call.layer.bias_gradient(gradient, ctx.call.geometry) if for_bias else None,
    )


def _run_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    history: Tensor | None,
    call: Call,
    input_dtype: torch.dtype,
    for_input: bool,
    for_weight: bool,
) -> Any:
    operands = (gradient, input, weight, scales, history)
    return call.layer.backward_operator(
        *operands, call.settings, call.geometry, input_dtype, for_input, for_weight
    )


class _Eager(torch.autograd.Function):
    """Keeps the rounded input. Its second output, the scales, lets second derivatives back in."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        bias, input_scale, weight_scale, history, call, plain = rest
        operands = (input, weight, bias, input_scale, weight_scale, history)
        layer, settings, geometry, dtype = call.layer, call.settings, call.geometry, call.dtype
        for_input, for_weight = ctx.needs_input_grad[:2]
        copies = for_weight and _needs_copy(input, settings)
        if plain:
            output = layer.new_output(input, weight, geometry, dtype)
            copy = layer.new_copy(input, geometry, forward_dtype(settings)) if copies else None
            scales = input.new_empty(2 if is_scaled(settings) else 0, dtype=torch.float32)
            layer.run_forward(*operands, settings, geometry, output, copy, scales)
        else:
            output, copy, scales = layer.forward_operator(
                *operands, settings, geometry, dtype, copies
            )
        _remember(ctx, input, history, call)
        ctx.copied, ctx.detoured = copies, None
        # As in stock, each operand is saved only for the other's gradient.
        ctx.weight_layout = None if for_input else weight
        kept = copy if copies else input if for_weight else None
        ctx.save_for_backward(kept, weight if for_input else None, scales)
        ctx.set_materialize_grads(False)
        return output, scales

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> Any:
        detoured, ctx.detoured = ctx.detoured, None
        if gradient is None:
            return detoured, None, None, None, *_NO_GRADIENTS
        input, weight, scales = ctx.saved_tensors
        if weight is None:
            weight = ctx.weight_layout
        run = _run_backward
        if torch.is_grad_enabled():
            run = _Backward.apply
            if ctx.copied:
                input = _Restored.apply(scales, input, ctx)
        for_input, *others = _gradients(ctx, run, gradient, input, weight, scales.detach())
        if detoured is not None:
            for_input = detoured if for_input is None else for_input + detoured
        return for_input, *others, None, *_NO_GRADIENTS


class _Restored(torch.autograd.Function):
    """The input, rebuilt from its rounded copy.

    The copy is not part of the graph, so a gradient for it takes a detour: it is left with the
    layer's node, which the edge through the scales then makes the engine visit.
    """

    @staticmethod
    def forward(ctx: Any, scales: Tensor, copy: Tensor, node: Any) -> Tensor:
        ctx.node, ctx.scale_count = node, scales.numel()
        return copy.float() * scales[0] if scales.numel() else copy.float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.node.needs_input_grad[0]:
            earlier = ctx.node.detoured
            ctx.node.detoured = gradient if earlier is None else earlier + gradient
        return gradient.new_zeros(ctx.scale_count), None, None


def _product(input: Tensor, weight: Tensor, call: Call) -> Tensor:
    return apply(input, weight, None, None, None, None, call)


def _total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


class _Backward(torch.autograd.Function):
    """The backward pass, made differentiable. Higher derivatives scale by their own amax."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _run_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, ctx.input_dtype, ctx.for_input, ctx.for_weight = inputs[5:]
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.set_materialize_grads(False)

    @staticmethod
    def _again(ctx: Any, gradient: Any, input: Any, weight: Any, *wanted: bool) -> Any:
        return _Backward.apply(
            gradient, input, weight, None, None, ctx.call, ctx.input_dtype, *wanted
        )

    @staticmethod
    def backward(ctx: Any, of_input: Tensor | None, of_weight: Tensor | None) -> Any:
        gradient, input, weight = ctx.saved_tensors
        needs_gradient, needs_input, needs_weight = ctx.needs_input_grad[:3]
        for_gradient = for_input = for_weight = None
        if ctx.for_input and of_input is not None:
            if needs_gradient:
                for_gradient = _product(of_input, weight, ctx.call)
            if needs_weight:
                for_weight = _Backward._again(ctx, gradient, of_input, weight, False, True)[1]
        if ctx.for_weight and of_weight is not None:
            if needs_gradient:
                for_gradient = _total(for_gradient, _product(input, of_weight, ctx.call))
            if needs_input:
                for_input = _Backward._again(ctx, gradient, None, of_weight, True, False)[0]
        return for_gradient, for_input, for_weight, None, None, *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        gradient, input, weight = ctx.saved_tensors
        of_gradient, of_input, of_weight = tangents[:3]
        if of_gradient is None:
            of_gradient = torch.zeros_like(gradient)
        for_input, for_weight = _Backward._again(
            ctx, of_gradient, input, weight, ctx.for_input, ctx.for_weight
        )
        if ctx.for_input and of_weight is not None:
            for_input = for_input + _Backward._again(ctx, gradient, None, of_weight, True, False)[0]
        if ctx.for_weight and of_input is not None:
            term = _Backward._again(ctx, gradient, of_input, weight, False, True)[1]
            for_weight = for_weight + term
        return for_input, for_weight


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        weight_scale: Tensor | None,
        history: Tensor | None,
        call: Call,
    ) -> Tensor:
        operands = (input, weight, bias, input_scale, weight_scale, history)
        for_weight = ctx.needs_input_grad[1]
        copies = for_weight and _needs_copy(input, call.settings)
        output, copy, scales = call.layer.forward_operator(
            *operands, call.settings, call.geometry, call.dtype, copies
        )
        _remember(ctx, input, history, call)
        ctx.save_for_backward(copy if copies else input if for_weight else None, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *_gradients(ctx, _run_backward, gradient, *ctx.saved_tensors), *_NO_GRADIENTS


class _Transformable(torch.autograd.Function):
    """For torch.func and forward mode. It keeps the input itself, which they differentiate."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        *operands, call = arguments
        output, _, scales = call.layer.forward_operator(
            *operands, call.settings, call.geometry, call.dtype, False
        )
        return output, scales

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, weight, *_, history, call = inputs
        _remember(ctx, input, history, call)
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(input, weight, output[1])
        ctx.save_for_forward(input, weight, output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
        return *_gradients(ctx, _Backward.apply, gradient, *ctx.saved_tensors), *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        input, weight, _ = ctx.saved_tensors
        of_input, of_weight, of_bias = tangents[:3]
        call = ctx.call
        if of_input is None:
            of_input = torch.zeros_like(input)
        tangent = apply(of_input, weight, of_bias, None, None, None, call)
        if of_weight is not None:
            tangent = tangent + _product(input, of_weight, call)
        return tangent, None
