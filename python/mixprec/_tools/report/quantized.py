"""What ``report`` says of a quantized layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from mixprec._ops.frozen import DYNAMIC, INT4, SIGNED, STATIC, UNROUNDED, Scheme, int4
from mixprec._torch.pytree import tree_map_only
from mixprec.nn._experts import Mixture, mix_in_fp32
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.int4 import gathered
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._frozen.weight import FrozenWeight

# An unusual seed. With the one that drew the weights, the noise would correlate with them.
_SEED = 0x8B17_5EED


def describe(layer: QuantizedLayer) -> str:
    """How the layer rounds its input, and why if that was not asked for."""
    # With several weights, one that has something to explain.
    name, frozen = max(layer._mp_frozen.items(), key=lambda item: bool(item[1].note))
    stored = layer._mp_stored(name)
    rounding = _input_rounding(frozen.scheme, stored)
    reason = layer._mp_weights_only_reason()
    remarks = [f"weights only: {reason}"] if reason else [rounding, frozen.note]
    if stored.precision is INT4:
        remarks.insert(0, f"groups of {stored.block_cols}")
    elif stored.column_scales is not None:
        remarks.append("a tied embedding and head are int8 in either precision")
    if isinstance(layer, nn.MultiheadAttention):
        remarks.append("attention products in fp32")
    return "; ".join(filter(None, remarks))


def _input_rounding(scheme: Scheme, stored: Stored) -> str:
    is_int8 = stored.held.dtype == torch.int8
    if scheme.activations == UNROUNDED:
        return "weights only"
    if scheme.activations == STATIC:
        unsigned = is_int8 and scheme.zero_point != SIGNED
        zero = f", zero point {scheme.zero_point}" if unsigned else ""
        return f"static input scale {scheme.input_scale:.3g}{zero}"
    if len(stored.shape) > 2:
        return "an input scale for each image" + (", or for each patch" if is_int8 else "")
    keeps_outliers = is_int8 and scheme.activations == DYNAMIC
    return "an input scale for each row" + (", with 16 bits for outliers" if keeps_outliers else "")


def float_result(layer: QuantizedLayer, *arguments: Any) -> Tensor:
    """The stock float32 result, with simulated weights in place of the lost originals."""
    copy = _float_copy(layer, torch.Generator().manual_seed(_SEED))
    run = functools.partial(mix_in_fp32, copy) if isinstance(layer, Mixture) else copy._mp_run_stock
    result = run(*tree_map_only(Tensor, _as_float32, arguments))
    return result[0] if isinstance(result, tuple) else result


def _float_copy(module: nn.Module, generator: torch.Generator) -> Any:
    def float_weight(value: Tensor | None) -> Tensor | None:
        if not isinstance(value, FrozenWeight):
            return None if value is None else value.float()
        return value.stored.as_stock(_unrounded(value.stored, generator), value.transposed)

    copy = object.__new__(type(module))
    parameters = {name: float_weight(value) for name, value in module._parameters.items()}
    children = {
        name: x if x is None else _float_copy(x, generator) for name, x in module._modules.items()
    }
    vars(copy).update(vars(module), _parameters=parameters, _modules=children)
    return copy


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _unrounded(stored: Stored, generator: torch.Generator) -> Tensor:
    """The originals are gone, so each value is drawn from those that round to its code."""
    if stored.precision is INT4:
        scales = int4.unpack(stored.held, stored.scales, stored.shape).scales
        steps = scales.repeat_interleave(stored.block_cols, 1)[:, : stored.shape[1]]
        steps = steps if stored.order is None else gathered(steps, stored.order.argsort())
        return stored.dequantized() + torch.rand(steps.shape, generator=generator).sub_(0.5) * steps
    codes = stored.codes().float()
    if stored.held.dtype == torch.int8:
        # A channel of zeros has an arbitrary scale.
        steps = codes.flatten(1).any(1).view(-1, *[1] * (codes.dim() - 1)).float()
    else:
        steps = codes.abs().log2_().floor_().exp2_().mul_(torch.finfo(stored.held.dtype).eps)
    codes += torch.rand(codes.shape, generator=generator).sub_(0.5).mul_(steps)
    return stored.with_codes(codes).dequantized()
