"""``convert`` and ``revert``: changing the class of layers in place."""

import warnings
from typing import TypeVar

import torch
from torch.nn import Module

from mixprec._compile import uncompile
from mixprec._core import integration
from mixprec._core.checks import check_model
from mixprec._core.numerics import FLOAT_DTYPES, Precision, parse_numerics
from mixprec._core.recipes import AnyRecipe, DelayedScaling
from mixprec._core.rollback import change_modules
from mixprec._core.selection import Patterns, scope
from mixprec._torch.fsdp import is_managed, is_shard
from mixprec._torch.tracing import FakeTensor
from mixprec.nn._conversion.bypasses import never_called, update_fast_paths
from mixprec.nn._conversion.classes import (
    change_class,
    class_after_convert,
    class_after_revert,
    is_own_forward,
)
from mixprec.nn._conversion.coverage import warn_if_much_is_left
from mixprec.nn._conversion.equivalence import find_equivalence
from mixprec.nn._conversion.kinds import (
    has_converted_form,
    is_mixture,
    overridden_method,
    replaced_methods,
    weight_names,
    wraps_stock,
)
from mixprec.nn._conversion.loading import guard_loading, unguard_loading
from mixprec.nn._conversion.reverting import make_stock
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._layer import ConvertedLayer, OwnLayer

_Model = TypeVar("_Model", bound=Module)


def convert(
    model: _Model,
    precision: Precision = "bf16",
    recipe: AnyRecipe | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> _Model:
    """Make the model's layers multiply in ``precision``, in place, and return the model.

    Modules, parameters, dtypes and hooks stay as they are. ``include`` and ``exclude`` take
    globs over qualified names, module types or predicates; layers that they leave out keep
    their present precision. ``report`` lists the layers that cannot be converted.
    """
    check_model(model)
    numerics = parse_numerics(precision, recipe)
    chosen = scope(model, has_converted_form, include, exclude)
    layers = [x for x in filter(has_converted_form, chosen) if why_not_convertible(x) is None]
    bypassed = never_called(model, converting=layers)
    changes = [(layer, class_after_convert(layer)) for layer in layers if id(layer) not in bypassed]
    if not changes:
        warnings.warn(
            "mixprec.convert found no layer to convert; print(mixprec.report(model)) says why",
            stacklevel=2,
        )

    def change() -> None:
        for layer, cls in changes:
            change_class(layer, cls)
            assert isinstance(layer, ConvertedLayer)
            layer._mp_configure(numerics)
        if changes and isinstance(numerics.recipe, DelayedScaling):
            guard_loading(model)
        update_fast_paths(model)

    change_modules(model, change)
    if changes:
        warn_if_much_is_left(model, chosen, quantized=False)
    return model


def revert(model: _Model) -> _Model:
    """Make the model's layers stock again, in place, dropping any amax history.

    Quantized layers get float parameters with the values of their frozen weights. It undoes
    `compile` too.
    """
    check_model(model)

    def change() -> None:
        make_stock(model.modules())
        uncompile(model.modules())
        update_fast_paths(model)
        unguard_loading(model)
        integration.active.after_revert(model)

    change_modules(model, change)
    return model


def why_not_convertible(layer: Module) -> str | None:
    """For a layer of a kind that we have a version of. None means that it can be converted."""
    if isinstance(layer, QuantizedLayer):
        return "its weight is frozen at 8 bits or 4"
    if reason := _lost_override(layer):
        return reason
    # Stock attention never calls out_proj, so calling an unusual one would change the model.
    if isinstance(layer, torch.nn.MultiheadAttention) and (
        not isinstance(layer.out_proj, torch.nn.Linear)
        or _lost_override(layer.out_proj)
        or wraps_stock(class_after_revert(layer.out_proj))
    ):
        return "its out_proj is not an ordinary Linear"
    if is_mixture(layer) and any(
        getattr(layer._parameters.get(name), "ndim", 0) != 3 or 0 in getattr(layer, name).shape
        for name in weight_names(layer)
    ):
        return "its weights are not stacks of matrices"
    # Reading a parametrized weight would run the parametrization, which may have state.
    weight = layer._parameters.get("weight")
    for tensor in layer.parameters() if weight is None else [weight]:
        if tensor.dtype not in FLOAT_DTYPES:
            return f"its weight is {tensor.dtype}"
        if tensor.device.type not in ("cpu", "meta"):
            return f"its weight is on {tensor.device}"
        if is_shard(tensor) and is_managed(layer):  # It is whole while the layer runs.
            continue
        if tensor.layout != torch.strided or _has_own_kernels(tensor):
            return "its weight is not a plain dense tensor"
    return None


def _lost_override(layer: Module) -> str | None:
    """Describes the user's own code that would no longer run, if there is any."""
    if isinstance(layer, OwnLayer):
        return None
    cls = type(layer)
    for method in replaced_methods(cls):
        if method in vars(layer) and not is_own_forward(layer, vars(layer)[method]):
            return f"{method} is replaced on the instance"
    overridden = overridden_method(cls)
    if overridden is None or wraps_stock(cls) or find_equivalence(layer):
        return None
    return f"{cls.__name__} overrides {overridden}"


def _has_own_kernels(tensor: torch.Tensor) -> bool:
    overrides = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return overrides and not isinstance(tensor, FakeTensor)
