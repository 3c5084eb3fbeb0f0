"""Running a stock function on operands that were cast to one dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.numerics import FLOAT_DTYPES

# These update running statistics in place.
_STATEFUL = ("batch_norm", "instance_norm")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in FLOAT_DTYPES and value.is_cpu else value
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value


def call_in(
    dtype: torch.dtype, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    given = [*args, *kwargs.values()]
    stateful = name in _STATEFUL
    # Stock's 16-bit normalisations take float32 statistics, which must not be rounded.
    cast = [
        x if stateful and dtype != torch.float32 and _is_vector(x) else _cast(x, dtype)
        for x in given
    ]
    with torch.autocast("cpu", enabled=False):
        result = function(*cast[: len(args)], **dict(zip(kwargs, cast[len(args) :], strict=True)))
    if stateful:
        for original, copy in zip(given, cast, strict=True):
            if _is_vector(original) and copy.dtype != original.dtype and not original.requires_grad:
                original.copy_(copy)
    return result


def _is_vector(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1
