"""What ``report`` says of a quantized layer."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._ops.frozen import DYNAMIC, GROUPED, SIGNED, STATIC, UNROUNDED
from ..nn._frozen_weight import FrozenWeight, Stored
from ..nn._quantized_layer import Frozen, QuantizedLayer

# Not a common one, from which the weights themselves may have been drawn.
_SEED = 0x8B17_5EED


def describe(layer: QuantizedLayer) -> str:
    """How the layer rounds its input, and why if that was not asked for."""
    frozen = next(iter(layer._mp_frozen.values()))
    reason = layer._mp_weights_only_reason()
    remarks = [f"weights only: {reason}"] if reason else [_input_rounding(frozen), frozen.note]
    if frozen.stored.column_scales is not None:
        remarks.append("a tied embedding and head are int8 in either precision")
    if isinstance(layer, nn.MultiheadAttention):
        remarks.append("attention products in fp32")
    return "; ".join(filter(None, remarks))


def _input_rounding(frozen: Frozen) -> str:
    scheme, is_int8 = frozen.scheme, frozen.stored.codes.dtype == torch.int8
    if scheme.activations == UNROUNDED:
        return "weights only"
    if scheme.activations == STATIC:
        unsigned = is_int8 and scheme.zero_point != SIGNED
        zero = f", zero point {scheme.zero_point}" if unsigned else ""
        return f"static input scale {scheme.input_scale:.3g}{zero}"
    if frozen.stored.codes.dim() > 2:
        return "an input scale for each image"
    span = {DYNAMIC: "row", GROUPED: "32 values" if is_int8 else "row"}[scheme.activations]
    return f"an input scale for each {span}"


def float_result(layer: QuantizedLayer, *arguments: Any) -> Tensor:
    """The stock float32 result, for weights as far from the codes as the originals were."""
    generator = torch.Generator().manual_seed(_SEED)
    originals: Any = [(module._parameters, dict(module._parameters)) for module in layer.modules()]
    try:
        for slots, parameters in originals:
            for name, value in parameters.items():
                if isinstance(value, FrozenWeight):
                    values = _unrounded(value.stored, generator)
                    slots[name] = values.t() if value.transposed else values
                elif value is not None:
                    slots[name] = value.float()
        result = layer._mp_run_stock(*tree_map_only(Tensor, _widened, arguments))
    finally:
        for slots, parameters in originals:
            slots.update(parameters)
    return result[0] if isinstance(result, tuple) else result


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _unrounded(stored: Stored, generator: torch.Generator) -> Tensor:
    """The originals are gone, so each value is drawn from those that round to its code."""
    codes = stored.codes.float()
    if stored.codes.dtype == torch.int8:
        # A channel of zeros has an arbitrary scale.
        steps = codes.flatten(1).any(1).view(-1, *[1] * (codes.dim() - 1)).float()
    else:
        steps = codes.abs().log2_().floor_().exp2_().mul_(torch.finfo(stored.codes.dtype).eps)
    codes += torch.rand(codes.shape, generator=generator).sub_(0.5).mul_(steps)
    return dataclasses.replace(stored, codes=codes).dequantized()
