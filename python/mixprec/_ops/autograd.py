"""Runs a bilinear product with its gradients: in eager mode, compiled, or under torch.func."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixprec._core.numerics import KernelSettings
from mixprec._ops.bilinear import Bilinear, BilinearCall, Operands, Saved
from mixprec._ops.capturing import is_captured_for_fusion
from mixprec._ops.checks import is_plain
from mixprec._ops.library import define_composite
from mixprec._torch.dynamo import never_compiled_alone
from mixprec._torch.tensors import NO_HANDLER, are_materialized, is_lazy
from mixprec._torch.tracing import in_forward_ad, in_func_transform, is_recorded

_NO_GRADIENTS = (None,) * 4
# By the name of a recorded operator, a function that does the same by the shortest way.
WITHOUT_DISPATCHER: dict[str, Callable[..., Tensor]] = {}


def _needs_gradient(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        weight.requires_grad or input.requires_grad or (bias is not None and bias.requires_grad)
    )


def run_directly(operands: Operands, call: BilinearCall) -> Tensor:
    """Calls the kernels without the dispatcher. `is_plain` and `are_materialized` must hold."""
    input, weight, bias = operands.input, operands.weight, operands.bias
    if _needs_gradient(input, weight, bias):
        result = _apply_eager(input, weight, bias, operands, call, True)
        return result[0] if type(result) is tuple else result
    # A master weight's `__torch_function__` would slow each attribute that the kernel reads.
    return NO_HANDLER(call.kind.run_forward, (), (operands, call, False))[0]


def _dispatch(operands: Operands, call: BilinearCall) -> Tensor:
    input, weight, bias = operands.input, operands.weight, operands.bias
    compiling = is_compiling()
    if not compiling and (in_func_transform() or in_forward_ad()):
        return _Transformable.apply(*operands, call)[0]
    if not _needs_gradient(input, weight, bias):
        return call.kind.dispatch_forward(operands, call, False)[0]
    if compiling:
        return _Compiled.apply(*operands, call)
    result = _Eager.apply(input, weight, bias, operands, call, False)
    return result[0] if type(result) is tuple else result


def run(operands: Operands, call: BilinearCall) -> Tensor:
    """Runs a product whose arguments have been checked, by the shortest way."""
    tensors = operands.input, operands.weight, operands.bias
    is_direct = is_plain(*tensors) and NO_HANDLER(are_materialized, (), tensors)
    return run_directly(operands, call) if is_direct else _dispatch(operands, call)


def run_with_options(operands: Operands, call: BilinearCall) -> Tensor:
    """`run`, for a call that has options in place of a geometry. A trace or export keeps those."""
    kind, options = call.kind, call.geometry
    if is_recorded() or (is_captured_for_fusion() and _needs_gradient(*operands[:3])):
        name = f"_{kind.name}" if operands.history is None else f"_{kind.name}_delayed"
        return getattr(torch.ops.mp, name)(*operands, list(call.settings), options, call.dtype)
    geometry = kind.geometry(operands.input, operands.weight, options)
    return run(operands, BilinearCall(kind, call.settings, geometry, call.dtype))


def define_recorded(kind: Bilinear, delayed: bool = False) -> None:
    """Defines the differentiable operator that stands for the product in a trace or an export.

    The ``delayed`` one declares its write to the history. It is a second operator because an export
    decomposes any that does, and loses its gradient. Graphs saved by earlier versions give a
    history to the first one, so that adds to it too.
    """

    def function(way: Any, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        *tensors, fields, options, dtype = rest
        settings = KernelSettings(*fields).with_notes(torch.is_grad_enabled())
        call = BilinearCall(kind, settings, kind.geometry(input, weight, options), dtype)
        return way(Operands(input, weight, *tensors), call)

    suffix, history = ("_delayed", "Tensor(a!)") if delayed else ("", "Tensor?")
    define_composite(
        f"_{kind.name}{suffix}(Tensor input, Tensor weight, Tensor? bias, Tensor? input_scale,"
        f" Tensor? weight_scale, {history} history, int[] settings, int[] options,"
        " ScalarType dtype) -> Tensor",
        functools.partial(function, _dispatch),
    )

    def run_product(*arguments: Any) -> Tensor:
        return function(run, *arguments)

    WITHOUT_DISPATCHER[f"mp._{kind.name}{suffix}"] = run_product


def _remember(ctx: Any, input: Tensor, history: Tensor | None, call: BilinearCall) -> None:
    # The history is not saved for backward: a hook that moves saved tensors would copy it.
    ctx.call, ctx.history, ctx.input_dtype = call, history, input.dtype


def _gradients(
    ctx: Any, backward: Any, gradient: Tensor, input: Tensor | None, weight: Tensor, scales: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of the input, the weight and the bias. ``backward`` is called like `dispatch_backward`."""
    for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
    call, saved = ctx.call, Saved(input, weight, scales, ctx.history)
    arguments = gradient, saved, call, ctx.input_dtype, for_input, for_weight
    if backward is None:  # The kernels are called directly.
        return NO_HANDLER(call.kind.run_backward, (), (*arguments, for_bias))
    of_input, of_weight = backward(*arguments)
    return (
        of_input if for_input else None,
        of_weight if for_weight else None,
        call.kind.bias_gradient(gradient, call.geometry) if for_bias else None,
    )


def _backward_differentiably(gradient: Tensor, saved: Saved, *rest: Any) -> Any:
    return _Backward.apply(gradient, *saved, *rest)


class _Eager(torch.autograd.Function):
    """Saves the rounded input in place of the input, which is larger.

    A second derivative must still reach the input. So there is a second output, the anchor, whose
    only use is to give `_Restored` an edge back to this node.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        operands: Operands,
        call: BilinearCall,
        is_direct: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        for_input, for_weight, _, _, _, _ = ctx.needs_input_grad
        copies = for_weight and call.kind.needs_copy(input, call)
        output, copy, scales = (
            NO_HANDLER(call.kind.run_forward, (), (operands, call, copies))
            if is_direct
            else call.kind.dispatch_forward(operands, call, copies)
        )
        anchor = None
        if copies and for_input:  # The copy costs nothing, but some dispatch modes refuse fp8.
            anchor = copy if is_direct else scales.clone()
        # As in stock, each operand is saved only for the other's gradient.
        ctx.to_save = (
            copy if copies else input if for_weight else None,
            weight if for_input else None,
            None if is_direct else anchor,
        )
        # Its own gradient needs only the weight's layout, which a change in place does not spoil.
        unsaved_weight = None if for_input else weight
        ctx.state = (call, operands.history, input.dtype, scales, copies, unsaved_weight)
        if anchor is None:
            return output
        ctx.materialize_grads = False
        return output, anchor

    @staticmethod
    @never_compiled_alone  # Dynamo would unpack a checkpoint's tensors a second time.
    def backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> Any:
        second_order = vars(ctx).pop("second_order", None)
        if gradient is None:
            return second_order, None, *_NO_GRADIENTS
        input, weight, anchor = ctx.saved_tensors
        ctx.call, ctx.history, ctx.input_dtype, scales, copied, unsaved_weight = ctx.state
        weight = unsaved_weight if weight is None else weight
        differentiated = torch.is_grad_enabled()
        backward: Any = None
        is_direct = type(scales) is tuple and is_plain(gradient, weight, input)
        if differentiated or not is_direct or is_lazy(gradient):
            scales = torch.as_tensor(scales, dtype=torch.float32, device=gradient.device)
            backward = ctx.call.kind.dispatch_backward
        if differentiated:
            backward = _backward_differentiably
            if copied:
                anchor = input if anchor is None else anchor
                input = _Restored.apply(anchor, input.detach(), scales[0], ctx)
        of_input, *others = _gradients(ctx, backward, gradient, input, weight, scales)
        return _total(of_input, second_order), *others, None, None, None


# Function.apply spends 2 us on torch.func, which `is_plain` has ruled out.
_apply_eager = super(torch.autograd.Function, _Eager).apply


class _Restored(torch.autograd.Function):
    """The input, rebuilt from its rounded copy for a second derivative.

    The input itself was not saved, so no edge leads to it. Its gradient is left on the node of
    `_Eager`, which the edge to the anchor makes autograd run next.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, copy: Tensor, scale: Tensor, node: Any) -> Tensor:
        ctx.node = node
        return node.call.kind.restore(copy, scale, node.call)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.node.second_order = _total(vars(ctx.node).get("second_order"), gradient)
        return _NO_GRADIENTS


def _total(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


class _Backward(torch.autograd.Function):
    """The backward pass, made differentiable. Higher derivatives scale by their own amax."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        gradient, input, weight, scales, history, call, *wanted = arguments
        saved = Saved(input, weight, scales, history)
        return call.kind.dispatch_backward(gradient, saved, call, *wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        gradient, input, weight, _, _, ctx.call, ctx.input_dtype, *wanted = inputs
        ctx.for_input, ctx.for_weight = wanted
        ctx.save_for_backward(gradient, input, weight)
        ctx.save_for_forward(gradient, input, weight)
        ctx.set_materialize_grads(False)

    @staticmethod
    def _again(ctx: Any, gradient: Any, input: Any, weight: Any, *wanted: bool) -> Any:
        saved = Saved(input, weight)
        return _backward_differentiably(gradient, saved, ctx.call, ctx.input_dtype, *wanted)

    @staticmethod
    def backward(ctx: Any, of_input: Tensor | None, of_weight: Tensor | None) -> Any:
        gradient, input, weight = ctx.saved_tensors
        needs_gradient, needs_input, needs_weight = ctx.needs_input_grad[:3]
        for_gradient = for_input = for_weight = None
        if ctx.for_input and of_input is not None:
            if needs_gradient:
                for_gradient = _dispatch(Operands(of_input, weight), ctx.call)
            if needs_weight:
                for_weight = _Backward._again(ctx, gradient, of_input, weight, False, True)[1]
        if ctx.for_weight and of_weight is not None:
            if needs_gradient:
                for_gradient = _total(for_gradient, _dispatch(Operands(input, of_weight), ctx.call))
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
    """For torch.compile, which has no second derivatives and cannot trace `_Eager`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        weight_scale: Tensor | None,
        history: Tensor | None,
        call: BilinearCall,
    ) -> Tensor:
        operands = Operands(input, weight, bias, input_scale, weight_scale, history)
        for_weight = ctx.needs_input_grad[1]
        copies = for_weight and call.kind.needs_copy(input, call)
        output, copy, scales = call.kind.dispatch_forward(operands, call, copies)
        _remember(ctx, input, history, call)
        ctx.save_for_backward(copy if copies else input if for_weight else None, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        backward = ctx.call.kind.dispatch_backward
        return *_gradients(ctx, backward, gradient, *ctx.saved_tensors), *_NO_GRADIENTS


class _Transformable(torch.autograd.Function):
    """For torch.func and forward mode. It keeps the input itself, which they differentiate."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, call = arguments
        output, _, scales = call.kind.dispatch_forward(Operands(*tensors), call, False)
        return output, scales

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, weight, *_, history, call = inputs
        _, scales = output
        _remember(ctx, input, history, call)
        ctx.mark_non_differentiable(scales)
        ctx.save_for_backward(input, weight, scales)
        ctx.save_for_forward(input, weight, scales)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
        gradients = _gradients(ctx, _backward_differentiably, gradient, *ctx.saved_tensors)
        return *gradients, *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        input, weight, _ = ctx.saved_tensors
        of_input, of_weight, of_bias = tangents[:3]
        if of_input is None:
            of_input = torch.zeros_like(input)
        tangent = _dispatch(Operands(of_input, weight, of_bias), ctx.call)
        if of_weight is not None:
            tangent = tangent + _dispatch(Operands(input, of_weight), ctx.call)
        return tangent, None
