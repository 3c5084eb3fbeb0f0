"""Checking a whole state dict before any of it is loaded into quantized layers or histories."""

import warnings
from typing import Any

import torch
from torch import nn

from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._core.rollback import change_modules
from mixprec._ops.checks import holds_dense_data
from mixprec._ops.frozen import INT4
from mixprec._torch.modules import load_hook_keys, load_hooks
from mixprec.nn import _history
from mixprec.nn._conversion.classes import class_after_revert
from mixprec.nn._conversion.kinds import is_mixture, overridden_method, weight_names
from mixprec.nn._conversion.reverting import make_stock
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.state_dict import FORMAT, FORMAT_MARK, FORMATS, INT4_FORMAT
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._frozen.weight import FrozenWeight


def guard_loading(model: nn.Module) -> None:
    if not load_hook_keys(model, check_state):
        model.register_load_state_dict_pre_hook(check_state)


def unguard_loading(model: nn.Module) -> None:
    for module in model.modules():
        for key in load_hook_keys(module, check_state):
            del load_hooks(module)[key]


def check_state(
    model: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Torch loads layer by layer and raises at the end, which would leave a mixture."""
    assign = metadata.get("assign_to_params_buffers", False)

    def check() -> None:
        unquantized = _float_in_version_1(model, state_dict, prefix)
        make_stock(unquantized.values())
        _check_histories(model, state_dict, prefix)
        _check_weights(model, state_dict, prefix, assign)
        if unquantized:
            message = f"the layers {list(unquantized)} are stock again, as their state is float"
            warnings.warn(message, stacklevel=1)

    try:
        change_modules(model, check)
    except ValueError as error:
        raise RuntimeError(f"{error}. Nothing was loaded.") from None


def _float_in_version_1(
    model: nn.Module, state_dict: dict[str, Any], prefix: str
) -> dict[str, nn.Module]:
    """Version 1 saved experts, and layers with their own ``forward``, as they were."""
    marks = {mark for mark in FORMATS for key in state_dict if key.endswith(mark)}
    return {
        path: layer
        for path, layer in model.named_modules(prefix=prefix[:-1])
        if isinstance(layer, QuantizedLayer)
        # Experts stay float when such a state is saved again.
        and (
            marks
            if is_mixture(layer)
            else FORMATS[1] in marks and overridden_method(class_after_revert(layer))
        )
        and layer is not model
        and getattr(state_dict.get(f"{path}.{weight_names(layer)[0]}"), "dtype", None)
        in FLOAT_DTYPES
    }


def _check_histories(model: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    layers = dict(model.named_modules(prefix=prefix[:-1], remove_duplicate=False))
    for key, value in state_dict.items():
        path, _, own_key = key.rpartition(".")
        for name in _history.names_for(layers[path]) if path in layers else ():
            if own_key.startswith(name + _history.VERSION_MARK) and (
                fault := _history.checkpoint_fault(name, own_key, value)
            ):
                raise ValueError(f'cannot load "{key}": {fault}')


def _check_weights(model: nn.Module, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
    formats: set[str] = set()
    # Which layers of an int4 model are int8 depends on their values, so those may trade places.
    both_have_int4 = any(key.endswith(INT4_FORMAT) for key in state_dict) and any(
        isinstance(x, FrozenWeight) and x.stored.precision is INT4 for x in model.parameters()
    )
    first_read: dict[Stored, tuple[str, Stored]] = {}
    for path, layer in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if not isinstance(layer, QuantizedLayer):
            continue
        path += "." if path else ""
        formats |= {path + name + mark for name in layer._mp_weights() for mark in FORMATS}
        for name, own in layer.named_parameters(recurse=False):
            if path + name in state_dict and (
                fault := _fault(state_dict[path + name], own, assign)
            ):
                raise ValueError(f'cannot load "{path}{name}": {fault}')
        for name, (_, stored) in layer._mp_read_state(state_dict, path).items():
            if stored is not None:
                own_type = layer._mp_stored(name).precision
                if stored.precision != own_type and not both_have_int4:
                    problem = f"it is {stored.precision}, but the layer holds {own_type}"
                    raise ValueError(f'cannot load "{path}{name}": {problem}')
                key, first = first_read.setdefault(layer._mp_stored(name), (path + name, stored))
                if first is not stored and not _same(first, stored):
                    raise ValueError(f'cannot load "{path}{name}": it differs from its tie "{key}"')
    for key in state_dict:
        weight, mark, version = key.rpartition(FORMAT_MARK)
        if mark and version.isdigit() and key.startswith(prefix) and key not in formats:
            if weight + FORMAT in formats:
                raise ValueError(f'cannot load "{weight}": its format {version} is not known')
            if _has_parameter(model, weight.removeprefix(prefix)):
                raise ValueError(f'cannot load "{weight}": it is quantized, but the layer is not')


def _fault(value: Any, own: torch.Tensor, assign: bool) -> str | None:
    if not holds_dense_data(value):
        return "it must be a dense tensor that holds data"
    if isinstance(own, FrozenWeight):  # Its format says what it must be.
        return None
    if value.shape != own.shape:
        return f"it has shape {list(value.shape)}, not {list(own.shape)}"
    is_usable = value.dtype in FLOAT_DTYPES or (value.dtype == torch.float64 and not assign)
    if not is_usable:
        return f"it must be float32, bfloat16 or float16, got {value.dtype}"
    return None


def _has_parameter(model: nn.Module, name: str) -> bool:
    try:
        model.get_parameter(name)
    except AttributeError:
        return False
    return True


def _same(first: Stored, second: Stored) -> bool:
    ours, theirs = first.tensors(), second.tensors()
    return ours.keys() == theirs.keys() and all(
        torch.equal(ours[field].view(torch.uint8), theirs[field].view(torch.uint8))
        for field in ours
    )
