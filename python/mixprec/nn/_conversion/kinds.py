"""The stock layers that we have versions of, and what a user's subclass of one overrides."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from mixprec._core import integration
from mixprec.nn import _convolution
from mixprec.nn._attention import MultiheadAttention
from mixprec.nn._experts import Experts, expert_weight_names
from mixprec.nn._frozen import layers
from mixprec.nn._frozen.attention import QuantizedMultiheadAttention, projection_names
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.experts import QuantizedExperts
from mixprec.nn._layer import ConvertedLayer
from mixprec.nn._linear import Linear, TransposedLinear


class Kind(NamedTuple):
    """A stock class and our versions of it."""

    stock: Any
    converted: type[ConvertedLayer] | None
    quantized: type[QuantizedLayer]


_KINDS = {
    kind.stock: kind
    for kind in (
        Kind(nn.Linear, Linear, layers.QuantizedLinear),
        Kind(nn.Embedding, None, layers.QuantizedEmbedding),
        Kind(nn.MultiheadAttention, MultiheadAttention, QuantizedMultiheadAttention),
        Kind(nn.Conv1d, _convolution.Conv1d, layers.QuantizedConv1d),
        Kind(nn.Conv2d, _convolution.Conv2d, layers.QuantizedConv2d),
        Kind(nn.Conv3d, _convolution.Conv3d, layers.QuantizedConv3d),
        Kind(nn.ConvTranspose1d, _convolution.ConvTranspose1d, layers.QuantizedConvTranspose1d),
        Kind(nn.ConvTranspose2d, _convolution.ConvTranspose2d, layers.QuantizedConvTranspose2d),
        Kind(nn.ConvTranspose3d, _convolution.ConvTranspose3d, layers.QuantizedConvTranspose3d),
    )
}


def kind_of(cls: type) -> Any:
    """The ``Kind`` whose stock class ``cls`` is or derives from, or None."""
    for base in cls.__mro__:
        if base in _KINDS:
            return _KINDS[base]
        if integration.active.is_transposed_linear(base):
            return Kind(base, TransposedLinear, layers.QuantizedTransposedLinear)
        if integration.active.is_experts(base):
            return Kind(base, Experts, QuantizedExperts)
    return None


def has_converted_form(module: nn.Module) -> bool:
    return has_quantized_form(module) and kind_of(type(module)).converted is not None


def has_quantized_form(module: nn.Module) -> bool:
    return kind_of(type(module)) is not None


def is_mixture(module: nn.Module) -> bool:
    return has_quantized_form(module) and kind_of(type(module)).converted is Experts


def may_be_int4(module: nn.Module) -> bool:
    return has_quantized_form(module) and kind_of(type(module)).quantized._mp_may_be_int4


def weight_names(layer: nn.Module) -> list[str]:
    if isinstance(layer, nn.MultiheadAttention):
        return projection_names(layer)
    return expert_weight_names(layer) if is_mixture(layer) else ["weight"]


def replaced_methods(cls: type) -> tuple[str, ...]:
    """The stock methods that no longer run once a layer of this class is ours."""
    kind = kind_of(cls)
    return (kind.converted or kind.quantized)._mp_replaced_methods


def overridden_method(cls: type) -> str | None:
    """The name of the first of those that ``cls`` overrides."""
    stock = kind_of(cls).stock
    names = replaced_methods(cls)
    return next((x for x in names if getattr(cls, x) is not getattr(stock, x)), None)


def overrides(cls: type, *, hidden: bool = False) -> list[Any]:
    """Each version of those methods that ``cls`` adds to the stock class.

    ``hidden`` includes those of mixins behind the stock class, which run only if called by name.
    """
    stock = kind_of(cls).stock
    classes = cls.__mro__ if hidden else cls.__mro__[: cls.__mro__.index(stock)]
    added = [vars(each) for each in classes if each not in stock.__mro__]
    return [members[name] for members in added for name in replaced_methods(cls) if name in members]


def wraps_stock(cls: type) -> bool:
    """Whether each override calls ``super().forward``, as that of a causal convolution does.

    Our forward then takes the stock one's place, and the overrides keep running around it.
    """
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in overrides(cls)]
    return bool(codes) and all(x and {"super", "forward"} <= {*x.co_names} for x in codes)
