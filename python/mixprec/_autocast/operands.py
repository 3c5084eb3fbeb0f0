"""Which operands a region understands. A call with any other goes to stock as it is."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._ops.checks import PLAIN_TYPES, is_dense
from mixprec._torch.tensors import is_lazy
from mixprec._torch.tracing import FakeTensor, FunctionalTensor

_TRACED_TYPES = (FakeTensor, FunctionalTensor)
_PLAIN_OPTIONS = (type(None), bool, int, float, str)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense CPU tensor whose memory holds its values."""
    return (
        (type(tensor) in PLAIN_TYPES or type(tensor) in _TRACED_TYPES)
        and tensor.is_cpu
        and is_dense(tensor)
        and (is_dynamo_compiling() or not is_lazy(tensor))
    )


def suit_kernels(values: Iterable[Any]) -> bool:
    """Whether all tensors among them are ordinary floats, and no value asks for another dtype."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES or kind in _TRACED_TYPES:
            if not (is_ordinary(value) and value.dtype in FLOAT_DTYPES):
                return False
        elif kind in _PLAIN_OPTIONS:
            continue
        elif isinstance(value, (list, tuple)):
            if not suit_kernels(value):
                return False
        elif isinstance(value, (Tensor, torch.dtype, torch.fx.Proxy, complex)):
            return False
    return True


def suits_as_mask(mask: Any, query: Any) -> bool:
    if not isinstance(mask, Tensor) or not isinstance(query, Tensor) or not is_ordinary(mask):
        return False
    if torch.is_autocast_enabled("cpu") and mask.dtype in FLOAT_DTYPES:
        return True
    return mask.dtype in (torch.bool, torch.float32, query.dtype)


def floats_in(values: Iterable[Any]) -> list[Tensor]:
    """The CPU tensors that a region may cast, also those in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in FLOAT_DTYPES and value.is_cpu:
                found.append(value)
        elif type(value) in (list, tuple):
            found += floats_in(value)
    return found


def differ_in_dtype(values: Iterable[Any]) -> bool:
    return len({tensor.dtype for tensor in floats_in(values)}) > 1
