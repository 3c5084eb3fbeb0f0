"""float32 Linear layers and convolutions in int8. Weights are rounded on every call."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixprec._accelerate import convolution as convolutions
from mixprec._core.state import Kernel, describe_call, thread
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._ops.frozen import (
    DYNAMIC,
    Scheme,
    frozen_convolution,
    frozen_linear,
    multiplies_integers,
    quantize_weight,
)
from mixprec._quantization.ipex_format import CONVOLUTION, LINEAR
from mixprec._torch import dispatcher
from mixprec._torch.autograd import in_backward
from mixprec.compat.ipex._toggles.passes import entry_for
from mixprec.compat.ipex._toggles.state import stored, suspended

NOTE = "by the int8 toggle"


class _WithStockGradients(torch.autograd.Function):
    """A Linear's given output, with the gradients of the unrounded layer."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, _: Any, output: list[Tensor]) -> Tensor:
        ctx.save_for_backward(input, weight)
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            gradient @ weight if for_input else None,
            rows.t() @ input.reshape(len(rows), weight.shape[1]) if for_weight else None,
            rows.sum(0) if for_bias else None,
            None,
        )


def _warn_of_float32(what: str) -> None:
    warnings.warn(f"the int8 toggle leaves {what} in float32; try mixprec.quantize", stacklevel=1)


def _takes(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not input.is_cpu or in_backward():
        return False
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if any(type(x) not in PLAIN_TYPES or x.is_nested for x in tensors):
        _warn_of_float32("compiled graphs, nested tensors and tensor subclasses")
        return False
    if any(
        not x.is_cpu or x.dtype is not torch.float32 or x.layout != torch.strided for x in tensors
    ):
        return False
    return weight.numel() > 0 and (bias is None or bias.shape == weight.shape[:1])


def _run(
    kind: str,
    input: Tensor,
    weight: Tensor,
    stock: Callable[[], Tensor],
    multiply: Callable[[Tensor, Tensor, Scheme], Tensor],
    groups: int = 1,
) -> Tensor:
    toggles = stored.toggles
    table = toggles.table
    with suspended():
        if toggles.calibrating:
            output = stock()
            if thread.state.observer is None:  # `report` changes no state.
                with table.lock:
                    if entry := entry_for(table, kind, weight, True):
                        table.observe(entry, input, output)
            describe_call("fp32", "calibrating")
            return output
        entry = entry_for(table, kind, weight, False) if table.entries else None
        if entry is not None and not entry.quantized:
            describe_call("fp32", f"{table.source} marks it as not quantized")
            return stock()
        static = entry and entry.input and entry.input.scheme(torch.int8)
        scheme = static or Scheme(DYNAMIC)
        note = NOTE if static else f"{NOTE}; dynamic, since no scale was calibrated"
        codes, scales = quantize_weight(weight, torch.int8)
        if not multiplies_integers(codes, scheme, False, groups):
            note = f"{NOTE}; depthwise, so only the weight is rounded"
        describe_call("int8", note)
        return multiply(codes, scales, scheme)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _takes(input, weight, bias) or weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        return None

    def multiply(codes: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
        with torch.no_grad():
            output = frozen_linear(input, codes, scales, bias, scheme, torch.float32)
        if not torch.is_grad_enabled():
            return output
        return _WithStockGradients.apply(input, weight, bias, [output])

    stock = functools.partial(torch.ops.aten.linear.default, input, weight, bias)
    run = functools.partial(_run, LINEAR, input, weight, stock, multiply)
    if thread.state.observer is None:
        return run()
    # This is above the dispatch mode, which would list each step of the rounding.
    return thread.state.observer.watch("linear", run, (input, weight, bias))


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    stride, padding, dilation, transposed, _, groups = options[:6]
    if transposed or not _takes(input, weight, bias):
        return None
    # An empty batch counts as a call too, so that later ones keep their places.
    if input.numel() and convolutions.geometry(input, weight, options[:6]) is None:
        return None

    def multiply(codes: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
        steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        with torch.no_grad():
            return frozen_convolution(input, codes, scales, bias, scheme, torch.float32, **steps)

    stock = functools.partial(torch.convolution, input, weight, bias, *options[:6])
    return _run(CONVOLUTION, input, weight, stock, multiply, groups)


def fused_layer(*arguments: Any, **options: Any) -> None:
    """Only TorchScript gets here, since it ignores the switch that closes the fused paths."""
    _warn_of_float32("scripted attention layers that take their fused path")


KERNELS: dict[str, Kernel] = {"linear": linear, dispatcher.CONVOLUTION: convolution}
KERNELS.update(dict.fromkeys(dispatcher.FUSED_LAYERS, fused_layer))
