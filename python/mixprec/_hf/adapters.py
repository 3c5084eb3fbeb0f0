"""Keeping peft's adapters in float, since they are trained, and the weights under them frozen."""

import functools
from typing import Any

import torch
from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

from mixprec.nn._conversion.reverting import make_stock
from mixprec.nn._experts import LOW_RANK
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.experts import QuantizedExperts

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
    for module in model.modules():
        _keep_factors_apart(module)


def _keep_factors_apart(wrapper: Any) -> None:
    """peft would add LoRA's product to a decoded copy of all experts, and keep it for backward."""
    is_wrapper = hasattr(type(wrapper), "get_delta_factors") and "forward" not in vars(wrapper)
    if is_wrapper and isinstance(wrapper.get_base_layer(), QuantizedExperts):
        vars(wrapper)["forward"] = functools.partial(_with_low_rank, wrapper)


def _with_low_rank(wrapper: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    is_active = not (wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs)
    is_frozen = isinstance(base, QuantizedExperts) and name in base._mp_frozen
    if not (is_active and is_frozen and base._mp_takes_low_rank(input)):
        return type(wrapper).forward(wrapper, input, *args, **kwargs)
    active = [x for x in wrapper.active_adapters if x in wrapper.lora_A]
    terms = [*kwargs.get(LOW_RANK, ()), *[(name, *wrapper.get_delta_factors(x)) for x in active]]
    return wrapper.base_layer(input, *args, **{**kwargs, LOW_RANK: terms})


@functools.cache
def watch_new_adapters() -> None:
    """peft trains a copy of each of its ``modules_to_save``, so that copy must not be quantized."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if torch.compiler.is_dynamo_compiling():  # It fails on a parent that is still being built.
        return
    if isinstance(child, ModuleDict) and name in _container_names(parent):
        vars(child)[_HOLDS_ADAPTERS] = True
        if "base_layer" in parent._modules:
            _keep_factors_apart(parent)
    elif child is not None and _HOLDS_ADAPTERS in vars(parent):
        make_stock(module for module in child.modules() if isinstance(module, QuantizedLayer))
