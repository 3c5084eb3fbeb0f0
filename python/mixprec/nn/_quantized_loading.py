"""Checking a whole state dict before any of it is loaded into a quantized model."""

from typing import Any

import torch
from torch import nn

from ._frozen_weight import Stored
from ._quantized_layer import QuantizedLayer
from ._quantized_state import FORMAT, FORMAT_MARK


def guard_loading(model: nn.Module) -> None:
    if not _guards(model):
        model.register_load_state_dict_pre_hook(check_state)


def unguard_loading(model: nn.Module) -> None:
    for module in model.modules():
        for key in _guards(module):
            del module._load_state_dict_pre_hooks[key]


def _guards(module: nn.Module) -> list[int]:
    hooks = module._load_state_dict_pre_hooks
    return [key for key, hook in hooks.items() if getattr(hook, "hook", None) is check_state]


def check_state(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Torch loads layer by layer and raises at the end, which would leave a mixture."""
    try:
        _check(model, state_dict, prefix)
    except ValueError as error:
        raise RuntimeError(f"{error}. Nothing was loaded.") from None


def _check(model: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    formats: set[str] = set()
    first_read: dict[Stored, tuple[str, Stored]] = {}
    for path, layer in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if not isinstance(layer, QuantizedLayer):
            continue
        path += "." if path else ""
        formats |= {path + name + FORMAT for name in layer._frozen}
        for name, own in layer.named_parameters(recurse=False):
            if (shape := getattr(state_dict.get(path + name), "shape", own.shape)) != own.shape:
                raise ValueError(
                    f'cannot load "{path}{name}": it has shape {list(shape)}, not {list(own.shape)}'
                )
        for name, (_, stored) in layer._read_state(state_dict, path).items():
            if stored is not None:
                key, first = first_read.setdefault(
                    layer._frozen[name].stored, (path + name, stored)
                )
                if first is not stored and not _same(first, stored):
                    raise ValueError(f'cannot load "{path}{name}": it differs from its tie "{key}"')
    for key in state_dict:
        weight, mark, version = key.rpartition(FORMAT_MARK)
        if mark and version.isdigit() and key.startswith(prefix) and key not in formats:
            if weight + FORMAT in formats:
                raise ValueError(f'cannot load "{weight}": its format {version} is not known')
            if _has_parameter(model, weight.removeprefix(prefix)):
                raise ValueError(f'cannot load "{weight}": it is quantized, but the layer is not')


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
