"""Keeping peft's adapters in float, since they are trained."""

import functools

import torch
from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

from mixprec.nn._conversion.reverting import make_stock
from mixprec.nn._frozen.base import QuantizedLayer

# An attribute of each ModuleDict in which a peft layer keeps adapters.
_HOLDS_ADAPTERS = "_mp_holds_adapters"


def _container_names(layer: Module) -> tuple[str, ...]:
    return getattr(type(layer), "adapter_layer_names", ())


def _containers(model: Module) -> list[Module]:
    children = [getattr(x, name, None) for x in model.modules() for name in _container_names(x)]
    return [child for child in children if isinstance(child, Module)]


def adapters_in(model: Module) -> list[Module]:
    return [module for container in _containers(model) for module in container.modules()]


def mark_containers(model: Module) -> None:
    """For those that were made before ``watch_new_adapters`` was called."""
    for container in _containers(model):
        if isinstance(container, ModuleDict):
            vars(container)[_HOLDS_ADAPTERS] = True


@functools.cache
def watch_new_adapters() -> None:
    """peft trains a copy of each of its ``modules_to_save``, so that copy must not be quantized."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if torch.compiler.is_dynamo_compiling():  # It fails on a parent that is still being built.
        return
    if isinstance(child, ModuleDict) and name in _container_names(parent):
        vars(child)[_HOLDS_ADAPTERS] = True
    elif child is not None and _HOLDS_ADAPTERS in vars(parent):
        make_stock(module for module in child.modules() if isinstance(module, QuantizedLayer))
