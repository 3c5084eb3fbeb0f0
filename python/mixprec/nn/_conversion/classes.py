"""Which class a layer gets when it is converted or quantized, and which when it is reverted."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from mixprec._torch.fsdp import sharding_mixin
from mixprec.nn import _convolution
from mixprec.nn._attention import MultiheadAttention
from mixprec.nn._conversion.respelled import Respelled, spelling_of
from mixprec.nn._frozen import layers as _quantized
from mixprec.nn._frozen.attention import QuantizedMultiheadAttention
from mixprec.nn._layer import ConvertedLayer, OwnLayer
from mixprec.nn._linear import Linear, TransposedLinear

# Keyed by name, so that transformers need not be imported.
_CONVERTED: dict[str, type[ConvertedLayer]] = {
    "torch.nn.modules.linear.Linear": Linear,
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    "torch.nn.modules.activation.MultiheadAttention": MultiheadAttention,
    **{f"torch.nn.modules.conv.{cls.__name__}": cls for cls in _convolution.LAYERS},
}

_QUANTIZED: dict[str, type[OwnLayer]] = {
    "torch.nn.modules.linear.Linear": _quantized.QuantizedLinear,
    "transformers.pytorch_utils.Conv1D": _quantized.QuantizedTransposedLinear,
    "torch.nn.modules.activation.MultiheadAttention": QuantizedMultiheadAttention,
    "torch.nn.modules.sparse.Embedding": _quantized.QuantizedEmbedding,
    **{f"torch.nn.modules.conv.{c.__bases__[1].__name__}": c for c in _quantized.CONVOLUTIONS},
}
_OURS = _QUANTIZED | _CONVERTED

# By our class and the stock class.
_generated: dict[tuple[type, type], type] = {}


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def supported_base(cls: type) -> Any:
    """The stock class in the tables that ``cls`` is or derives from, or None."""
    return next((base for base in cls.__mro__ if _full_name(base) in _OURS), None)


def is_supported(module: Module) -> bool:
    """Whether it is a kind of layer that can be converted."""
    return any(_full_name(base) in _CONVERTED for base in type(module).__mro__)


def is_quantizable(module: Module) -> bool:
    """Whether it is a kind of layer that is quantized through its one ``weight``."""
    is_known = supported_base(type(module)) is not None
    return is_known and not isinstance(module, torch.nn.MultiheadAttention)


def replaced_methods(cls: type) -> tuple[str, ...]:
    """The methods of a supported class that no longer run once it is converted."""
    return _OURS[_full_name(supported_base(cls))]._mp_replaced_methods


def overridden_method(cls: type) -> str | None:
    """The first of those that ``cls`` has its own version of."""
    base = supported_base(cls)
    return next((x for x in replaced_methods(cls) if getattr(cls, x) is not getattr(base, x)), None)


def wraps_stock(cls: type) -> bool:
    """Whether each forward of its own calls the next, as a convolution that pads its input does.
    Ours then takes the stock one's place, and the overrides stay."""
    base = supported_base(cls)
    added = cls.__mro__[: cls.__mro__.index(base)]
    own = [vars(each)[x] for each in added for x in replaced_methods(cls) if x in vars(each)]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in own]
    return bool(codes) and all(x and {"super", "forward"} <= {*x.co_names} for x in codes)


def class_after_convert(layer: Module) -> type:
    return _map_class(layer, _converted_class)


def class_after_quantize(layer: Module) -> type:
    return _quantized_class(class_after_revert(layer))


def class_after_revert(layer: Module) -> type:
    return _map_class(layer, _stock_class)


def change_class(layer: Module, cls: type) -> None:
    own, old = vars(layer), type(layer)
    if not issubclass(cls, Respelled):
        own.pop("_mp_spelling", None)
    elif not isinstance(layer, Respelled):
        own["_mp_spelling"] = spelling_of(layer, supported_base(old))
    # accelerate keeps the bound method on the instance, even after it has removed its hook.
    for name, value in list(own.items()):
        if is_own_forward(layer, value):
            own[name] = MethodType(cls.forward, layer)  # type: ignore[attr-defined]
    layer.__class__ = cls


def is_own_forward(layer: Module, value: object) -> bool:
    return isinstance(value, MethodType) and value == MethodType(type(layer).forward, layer)


def _map_class(layer: Module, mapping: Callable[[type], type]) -> type:
    return _map_below_torch(type(layer), parametrize.is_parametrized(layer), mapping)


def _map_below_torch(cls: type, parametrized: bool, mapping: Callable[[type], type]) -> type:
    # fully_shard and parametrizations each add a throwaway subclass, and find the real class by
    # its place among that one's bases. So they have to stay on top.
    *mixins, base = cls.__bases__
    if mixins and issubclass(mixins[0], sharding_mixin()):
        mapped = _map_below_torch(base, parametrized, mapping)
    elif parametrized:
        mapped = _map_below_torch(base, False, mapping)
    else:
        return mapping(cls)
    return cls if mapped is base else type(cls.__name__, (*mixins, mapped), dict(vars(cls)))


def _converted_class(stock: type) -> type:
    if issubclass(stock, ConvertedLayer):
        return stock
    return _combined(_CONVERTED[_full_name(supported_base(stock))], stock)


def _quantized_class(stock: type) -> type:
    return _combined(_QUANTIZED[_full_name(supported_base(stock))], stock)


def _combined(ours: type, stock: type) -> type:
    if stock in ours.__bases__:
        return ours
    if (ours, stock) not in _generated:
        _generated.setdefault((ours, stock), _generate(ours, stock))
    return _generated[ours, stock]


def _stock_class(cls: type) -> type:
    """A user's own subclass of a converted layer has no stock class, and maps to itself."""
    if cls in _CONVERTED.values() or cls in _QUANTIZED.values():
        return supported_base(cls)
    return vars(cls).get("_mp_generated_from", cls)


def _generate(ours: type, stock: type) -> type:
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "__reduce_ex__": _reduce_generated,
        "_mp_generated_from": stock,
    }
    if wraps_stock(stock):
        return type(stock.__name__, (stock, _combined(ours, supported_base(stock))), namespace)
    if issubclass(ours, ConvertedLayer):
        namespace["__init__"] = ConvertedLayer.__init__
        # A lazy layer changes its own class on its first call.
        if (initialised := getattr(stock, "cls_to_become", None)) is not None:
            namespace["cls_to_become"] = _converted_class(initialised)
    bases = (Respelled, ours, stock) if overridden_method(stock) else (ours, stock)
    return type(stock.__name__, bases, namespace)


def _reduce_generated(layer: Any, protocol: int) -> tuple[Any, ...]:
    # Another process cannot import a generated class, but it can generate it again.
    new = _new_generated if isinstance(layer, ConvertedLayer) else _new_quantized
    return new, (layer._mp_generated_from,), layer.__getstate__()


def _new_generated(stock: type) -> Module:
    cls: Any = _converted_class(stock)
    return cls.__new__(cls)


def _new_quantized(stock: type) -> Module:
    cls: Any = _quantized_class(stock)
    return cls.__new__(cls)
