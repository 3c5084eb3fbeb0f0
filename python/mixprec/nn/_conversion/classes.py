"""Which class a layer gets when it is converted or quantized, and which when it is reverted."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from mixprec._torch.fsdp import sharding_mixin
from mixprec.nn._attention import MultiheadAttention
from mixprec.nn._conversion.equivalence import EquivalentForward, find_equivalence
from mixprec.nn._conversion.kinds import kind_of, overridden_method, wraps_stock
from mixprec.nn._layer import ConvertedLayer

# A class of ours and a subclass of its stock class -> the class that derives from both.
_combinations: dict[tuple[type, type], type] = {}


def class_after_convert(layer: Module) -> type:
    return _map_class(type(layer), parametrize.is_parametrized(layer), _converted_class)


MultiheadAttention._mp_class_after_convert = class_after_convert


def class_after_quantize(layer: Module) -> type:
    return _quantized_class(class_after_revert(layer))


def class_after_revert(layer: Module) -> type:
    return _map_class(type(layer), parametrize.is_parametrized(layer), _stock_class)


def change_class(layer: Module, cls: type) -> None:
    own = vars(layer)
    if not issubclass(cls, EquivalentForward):
        own.pop("_mp_equivalence", None)
    elif not isinstance(layer, EquivalentForward):
        own["_mp_equivalence"] = find_equivalence(layer)
    # A tool that patched forward may have left the bound method on the instance.
    for name, value in list(own.items()):
        if is_own_forward(layer, value):
            own[name] = MethodType(cls.forward, layer)  # type: ignore[attr-defined]
    layer.__class__ = cls


def is_own_forward(layer: Module, value: object) -> bool:
    return isinstance(value, MethodType) and value == MethodType(type(layer).forward, layer)


def _map_class(cls: type, parametrized: bool, mapping: Callable[[type], type]) -> type:
    # fully_shard and parametrizations each add a throwaway subclass, and find the real class by
    # its place among that one's bases. So they have to stay on top.
    *mixins, base = cls.__bases__
    if mixins and issubclass(mixins[0], sharding_mixin()):
        mapped = _map_class(base, parametrized, mapping)
    elif parametrized:
        mapped = _map_class(base, False, mapping)
    else:
        return mapping(cls)
    return cls if mapped is base else type(cls.__name__, (*mixins, mapped), dict(vars(cls)))


def _converted_class(cls: type) -> type:
    return cls if issubclass(cls, ConvertedLayer) else _combined(kind_of(cls).converted, cls)


def _quantized_class(cls: type) -> type:
    return _combined(kind_of(cls).quantized, cls)


def _stock_class(cls: type) -> type:
    """A user's own subclass of a converted layer has no stock class, and maps to itself."""
    kind = kind_of(cls)
    if kind is not None and cls in (kind.converted, kind.quantized):
        return kind.stock
    return vars(cls).get("_mp_generated_from", cls)


def _combined(ours: type, stock: type) -> type:
    if stock in ours.__bases__:
        return ours
    if (ours, stock) not in _combinations:
        _combinations.setdefault((ours, stock), _generate(ours, stock))
    return _combinations[ours, stock]


def _generate(ours: type, stock: type) -> type:
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "__reduce_ex__": _reduce_generated,
        "_mp_generated_from": stock,
    }
    if wraps_stock(stock):
        return type(stock.__name__, (stock, _combined(ours, kind_of(stock).stock)), namespace)
    if issubclass(ours, ConvertedLayer):
        namespace["__init__"] = ConvertedLayer.__init__
        # A lazy layer changes its own class on its first call.
        if (initialised := getattr(stock, "cls_to_become", None)) is not None:
            namespace["cls_to_become"] = _converted_class(initialised)
    bases = (EquivalentForward, ours, stock) if overridden_method(stock) else (ours, stock)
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
