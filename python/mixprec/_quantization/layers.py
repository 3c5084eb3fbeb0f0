"""Turning stock layers into quantized ones. A layer's own weight may be on the meta device.

Each function takes all the layers that share one weight. ``adapt_model`` follows the last of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixprec._core import integration
from mixprec._ops.frozen import INT4, Scheme
from mixprec._ops.frozen.int4 import round_to_groups
from mixprec._torch.fsdp import is_managed
from mixprec.nn._conversion.bypasses import never_called, update_fast_paths
from mixprec.nn._conversion.classes import change_class, class_after_quantize, class_after_revert
from mixprec.nn._conversion.convert import why_not_convertible
from mixprec.nn._conversion.kinds import has_quantized_form, is_mixture, kind_of, weight_names
from mixprec.nn._conversion.loading import guard_loading
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.int4 import store_int4
from mixprec.nn._frozen.stored import Stored, as_rows, store, store_tied_head
from mixprec.nn._frozen.weight import frozen_parameter
from mixprec.nn._layer import ConvertedLayer


class InputMode(NamedTuple):
    """How a layer is to round its input."""

    scheme: Scheme
    note: str | None = None  # why that is not what the user asked for


def skip_reasons(model: nn.Module, attention: Iterable[nn.Module] = ()) -> dict[int, str]:
    """The id of each layer that cannot be quantized, with the reason.

    ``attention`` is about to be quantized, and will then call its ``out_proj``.
    """
    bypassed = never_called(model, attention)
    bypassed |= {id(x): "it is part of a peft adapter" for x in integration.active.adapters(model)}
    reasons = {
        id(layer): bypassed.get(id(layer)) or _why_not_quantizable(layer)
        for layer in model.modules()
        if has_quantized_form(layer) and not isinstance(layer, QuantizedLayer)
    }
    return {key: reason for key, reason in reasons.items() if reason}


def _why_not_quantizable(layer: nn.Module) -> str | None:
    if reason := why_not_convertible(layer):
        return reason
    if is_managed(layer):
        return "fully_shard holds its weight"
    weights: list[Any] = [layer._parameters.get(name) for name in weight_names(layer)]
    if any(weight is None for weight in weights) or nn.utils.parametrize.is_parametrized(layer):
        return "its weight is computed from other parameters"
    if any(map(nn.parameter.is_lazy, weights)):
        return "it is lazy and has not run yet"
    if issubclass(class_after_revert(layer), ConvertedLayer):
        return "it is a subclass of a converted layer"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "max_norm rewrites its weight"
    return None


def is_transposed(layer: nn.Module) -> bool:
    """Whether the stock weight is [in, out]."""
    if is_mixture(layer):
        return bool(layer.is_transposed)
    return kind_of(type(layer)).quantized._mp_transposed


def is_tied_head(layers: Sequence[nn.Module]) -> bool:
    """Whether they are an embedding and a head. Such a weight is int8 in either precision."""
    return {isinstance(layer, nn.Embedding) for layer in layers} == {True, False}


def rows_of(layer: nn.Module, weight: Tensor) -> tuple[Tensor, int]:
    """A weight of the layer as `Stored` has it, and the number of its experts."""
    experts = len(weight) if is_mixture(layer) else 0
    return as_rows(weight, is_transposed(layer), experts), experts


def round_weight(
    layers: Sequence[nn.Module], weight: Tensor, dtype: torch.dtype, group_size: int = 0
) -> Stored:
    """``weight`` has the stock layers' shape. Nothing is changed. int4's groups are not fitted."""
    with torch.inference_mode(False), torch.no_grad():
        rows, experts = rows_of(layers[0], weight)
        if dtype is INT4:
            return store_int4(round_to_groups(rows, group_size)[0], group_size, experts)
        stored = store_tied_head(rows) if is_tied_head(layers) else store(rows, dtype)
        return replace(stored, experts=experts)


def freeze(
    layers: Sequence[nn.Module], name: str, stored: Stored, modes: Mapping[int, InputMode]
) -> None:
    """Makes the layers quantized, with ``stored`` as their parameter ``name``.

    ``modes`` is keyed by the layers' ids.
    """
    weight = frozen_parameter(stored, getattr(layers[0], name).dtype, is_transposed(layers[0]))
    for layer in layers:
        cls = class_after_quantize(layer)
        if isinstance(layer, ConvertedLayer):
            layer._mp_unconfigure()
        change_class(layer, cls)
        assert isinstance(layer, QuantizedLayer)
        layer._mp_freeze(name, weight, *modes[id(layer)])


def adapt_model(model: nn.Module) -> None:
    """Prepares the rest of the model for the layers that were quantized."""
    warned: set[str] = set()
    for module in model.modules():
        for weight in module._mp_weights().values() if isinstance(module, QuantizedLayer) else ():
            weight.stored.warned = warned
    update_fast_paths(model)
    guard_loading(model)
    integration.active.after_quantize(model)
