"""Which class a layer gets when it is converted, and which when it is reverted."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from . import _convolution
from ._attention import MultiheadAttention
from ._layer import ConvertedLayer
from ._linear import Linear, TransposedLinear

# Keyed by name, so that transformers need not be imported.
_CONVERTED: dict[str, type[ConvertedLayer]] = {
    "torch.nn.modules.linear.Linear": Linear,
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    "torch.nn.modules.activation.MultiheadAttention": MultiheadAttention,
    **{f"torch.nn.modules.conv.{cls.__name__}": cls for cls in _convolution.LAYERS},
}

_generated: dict[type, type] = {}


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def supported_base(cls: type) -> Any:
    """The stock class in the table that ``cls`` is or derives from, or None."""
    return next((base for base in cls.__mro__ if _full_name(base) in _CONVERTED), None)


def replaced_methods(cls: type) -> tuple[str, ...]:
    """The methods of a supported class that no longer run once it is converted."""
    return _CONVERTED[_full_name(supported_base(cls))]._replaced_methods


def class_after_convert(layer: Module) -> type:
    return _map_class(layer, _converted_class)


def class_after_revert(layer: Module) -> type:
    return _map_class(layer, _stock_class)


def _map_class(layer: Module, mapping: Callable[[type], type]) -> type:
    cls = type(layer)
    if not parametrize.is_parametrized(layer):
        return mapping(cls)
    # torch keeps a parametrization's properties in a throwaway subclass, and removes it by
    # going back to that class's first base. So it has to stay on top.
    base = mapping(cls.__bases__[0])
    return cls if base is cls.__bases__[0] else type(cls.__name__, (base,), dict(vars(cls)))


def _converted_class(stock: type) -> type:
    if issubclass(stock, ConvertedLayer):
        return stock
    converted = _CONVERTED[_full_name(supported_base(stock))]
    if stock in converted.__bases__:
        return converted
    if stock not in _generated:
        _generated.setdefault(stock, _generate(converted, stock))
    return _generated[stock]


def _stock_class(cls: type) -> type:
    """A user's own subclass of a converted layer has no stock class, and maps to itself."""
    if cls in _CONVERTED.values():
        return supported_base(cls)
    return vars(cls).get("_generated_from", cls)


def _generate(converted: type, stock: type) -> type:
    namespace = {
        "__module__": __name__,
        "__init__": ConvertedLayer.__init__,
        "__reduce_ex__": _reduce_generated,
        "_generated_from": stock,
    }
    # A lazy layer changes its own class on its first call.
    if (initialised := getattr(stock, "cls_to_become", None)) is not None:
        namespace["cls_to_become"] = _converted_class(initialised)
    return type(stock.__name__, (converted, stock), namespace)


def _reduce_generated(layer: Any, protocol: int) -> tuple[Any, ...]:
    # Another process cannot import a generated class, but it can generate it again.
    return _new_generated, (layer._generated_from,), layer.__getstate__()


def _new_generated(stock: type) -> Module:
    cls: Any = _converted_class(stock)
    return cls.__new__(cls)
