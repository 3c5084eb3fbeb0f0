"""Gradients for bilinear layers: one function each for eager mode, compilers and torch.func."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from mixprec._core.numerics import FP8_DTYPES, Settings, copy_dtype, with_records
from mixprec._ops.bilinear import Bilinear, Call, Scales
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._ops.library import define_composite
from mixprec._torch.dynamo import never_compiled_alone

# Input, weight, bias, input scale, weight scale and amax history.
Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_NO_GRADIENTS = (None,) * 4
# Takes a function, () and its arguments. A master weight's handler would slow each look at it.
_unhandled: Any = torch.nn.Parameter.__torch_function__


def is_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing needs to see the call, so that it may skip the dispatcher."""
    return (
        not is_dynamo_compiling()  # other compilers use tensor subclasses
        and type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and not (
            _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
        )
    )


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory is not its values, though its class and layout do not say so."""
    return tensor.is_neg() or tensor._is_zerotensor() or is_legacy_batchedtensor(tensor)


def _needs_gradient(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        weight.requires_grad or input.requires_grad or (bias is not None and bias.requires_grad)
    )


def apply_plain(operands: Operands, call: Call) -> Tensor:
    """Runs a layer straight on its kernels. `is_plain` must hold."""
    input, weight, bias, _, _, _ = operands
    if _needs_gradient(input, weight, bias):
        result = _apply_eager(input, weight, bias, operands, call, True)
        return result[0] if type(result) is tuple else result
    arguments = (*operands, call.settings, call.geometry, call.dtype, False)
    return _unhandled(call.layer.run_forward, (), arguments)[0]


def apply(operands: Operands, call: Call) -> Tensor:
    """Runs a layer through the dispatcher. Its arguments must have been checked."""
    compiling = is_compiling()
    if not compiling and (_are_functorch_transforms_active() or forward_ad._current_level >= 0):
        return _Transformable.apply(*operands, call)[0]
    if not _needs_gradient(*operands[:3]):
        arguments = (*operands, call.settings, call.geometry, call.dtype, False)
        return call.layer.forward_operator(*arguments)[0]
    if compiling:
        return _Compiled.apply(*operands, call)
    result = _Eager.apply(*operands[:3], operands, call, False)
    return result[0] if type(result) is tuple else result


def run(operands: Operands, call: Call) -> Tensor:
    """Runs a layer whose arguments have been checked, by the shortest way."""
    input, weight, bias, _, _, _ = operands
    if not (is_plain(input, weight, bias) and input.is_cpu):
        return apply(operands, call)
    negated = input.is_neg() or weight.is_neg() or (bias is not None and bias.is_neg())
    return apply(operands, call) if negated else apply_plain(operands, call)


def is_recorded() -> bool:
    """Whether torch.export or torch.jit.trace is recording. Neither keeps an autograd.Function."""
    return is_exporting() if is_compiling() else _is_tracing()


def record(operands: Operands, call: Call) -> Tensor:
    """Runs a layer as one differentiable operator. The call has options in place of a geometry."""
    operator = getattr(torch.ops.mp, f"_{call.layer.name}")
    return operator(*operands, with_records(call.settings, False), call.geometry, call.dtype)


def run_with_options(operands: Operands, call: Call) -> Tensor:
    """`run` or `record`, for a call that has options in place of a geometry."""
    if is_recorded():
        return record(operands, call)
    geometry = call.layer.geometry(operands[0], operands[1], call.geometry)
    return run(operands, Call(call.layer, call.settings, geometry, call.dtype))


def make_traceable(layer: Bilinear) -> Bilinear:
    """Defines the operator that `record` calls for the layer."""

    def traced(*arguments: Any) -> Tensor:
        settings = with_records(arguments[6], torch.is_grad_enabled())
        geometry = layer.geometry(arguments[0], arguments[1], arguments[7])
        return apply(arguments[:6], Call(layer, settings, geometry, arguments[8]))

    define_composite(
        f"_{layer.name}(Tensor input, Tensor weight, Tensor? bias, Tensor? input_scale,"
        " Tensor? weight_scale, Tensor? history, int[] settings, int[] options,"
        " ScalarType dtype) -> Tensor",
        traced,
    )
    return layer


def _needs_copy(input: Tensor, settings: Settings) -> bool:
    dtype = input.dtype
    return dtype is torch.float32 or dtype not in (copy_dtype(settings), *FP8_DTYPES)


def _remember(ctx: Any, input: Tensor, history: Tensor | None, call: Call) -> None:
    # The history is not saved for backward: a hook that moves saved tensors would copy it.
    ctx.call, ctx.history, ctx.input_dtype = call, history, input.dtype


def _gradients(
    ctx: Any, backward: Any, gradient: Tensor, input: Tensor | None, weight: Tensor, scales: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
    operands = (gradient, input, weight, scales, ctx.history)
    gradients = backward(*operands, ctx.call, ctx.input_dtype, for_input, for_weight)
    return (
        gradients[0] if for_input else None,
        gradients[1] if for_weight else None,
        ctx.call.layer.bias_gradient(gradient, ctx.call.geometry) if for_bias else None,
    )


def _run_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: Tensor | Scales | None,
    history: Tensor | None,
    call: Call,
    input_dtype: torch.dtype,
    for_input: bool,
    for_weight: bool,
) -> Any:
    operands = (gradient, input, weight, scales, history)
    arguments = (*operands, call.settings, call.geometry, input_dtype, for_input, for_weight)
    if isinstance(scales, tuple):
        return _unhandled(call.layer.backward, (), arguments)
    return call.layer.backward_operator(*arguments)


class _Eager(torch.autograd.Function):
    """Keeps the rounded input. A second output lets higher derivatives find their way back."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, _: Any, operands: Any, call: Call, plain: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        needs = ctx.needs_input_grad
        copies = needs[1] and _needs_copy(input, call.settings)
        layer, arguments = call.layer, (*operands, call.settings, call.geometry, call.dtype, copies)
        output, copy, scales = (
            _unhandled(layer.run_forward, (), arguments)
            if plain
            else layer.forward_operator(*arguments)
        )
        # Any tensor at hand will do, but some dispatch modes cannot take an fp8 one.
        way_back = (copy if plain else scales.clone()) if copies and needs[0] else None
        # As in stock, each operand is saved only for the other's gradient.
        ctx.to_save = (
            copy if copies else input if needs[1] else None,
            weight if needs[0] else None,
            None if plain else way_back,
        )
        ctx.rest = (call, operands[5], input.dtype, scales, copies, None if needs[0] else weight)
        if way_back is None:
            return output
        ctx.materialize_grads = False
        return output, way_back

    @staticmethod
    @never_compiled_alone  # Dynamo would unpack a checkpoint's tensors a second time.
    def backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> Any:
        detoured = vars(ctx).pop("detoured", None)
        if gradient is None:
            return detoured, None, *_NO_GRADIENTS
        input, weight, way_back = ctx.saved_tensors
        ctx.call, ctx.history, ctx.input_dtype, scales, copied, weight_layout = ctx.rest
        weight = weight_layout if weight is None else weight
        differentiated = torch.is_grad_enabled()
        if differentiated or not is_plain(gradient, weight, input) or is_lazy(gradient):
            scales = torch.as_tensor(scales, dtype=torch.float32, device=gradient.device)
        backward: Any = _run_backward
        if differentiated:
            backward = _Backward.apply
            if copied:
                way_back = input if way_back is None else way_back
                input = _Restored.apply(way_back, input.detach(), scales[0], ctx)
        for_input, *others = _gradients(ctx, backward, gradient, input, weight, scales)
        return _total(for_input, detoured), *others, None, None, None


# Function.apply spends 2 us on torch.func, which `is_plain` has ruled out.
_apply_eager = super(torch.autograd.Function, _Eager).apply


class _Restored(torch.autograd.Function):
    """The input, rebuilt from its rounded copy.

    The input itself is gone, so its gradient takes a detour: it is left with the layer's node,
    which the edge to `way_back` makes the engine visit next.
    """

    @staticmethod
    def forward(ctx: Any, way_back: Tensor, copy: Tensor, scale: Tensor, node: Any) -> Tensor:
        ctx.node = node
        return node.call.layer.restore(copy, scale, node.call)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.node.detoured = _total(vars(ctx.node).get("detoured"), gradient)
        return _NO_GRADIENTS


def _product(input: Tensor, weight: Tensor, call: Call) -> Tensor:
    return apply((input, weight, None, None, None, None), call)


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
        tangent = apply((of_input, weight, of_bias, None, None, None), call)
        if of_weight is not None:
            tangent = tangent + _product(input, of_weight, call)
        return tangent, None
