"""The dtype that stock would return, and running stock on operands cast to one dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, get_autocast_dtype, is_autocast_enabled
from torch.compiler import is_compiling

from mixprec._accelerate.advice import warn_if_slow
from mixprec._autocast.operands import floats_in, is_ordinary
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._core.state import thread

# These update running statistics in place.
_STATEFUL = ("batch_norm", "instance_norm")


def output_dtype(input: Tensor) -> torch.dtype:
    """What a stock layer would return. If that is 16-bit, stock's products may get it next."""
    autocasts = is_autocast_enabled("cpu") and input.is_cpu
    dtype = get_autocast_dtype("cpu") if autocasts else input.dtype
    if dtype is not float32:
        region = thread.state.region
        if region is None or not region.takes_products:
            warn_if_slow(dtype)
    return dtype


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in FLOAT_DTYPES and value.is_cpu else value
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value


def _without_autocast(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if is_compiling():
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)
    # The context manager would take as long as a step of a small recurrent cell.
    enabled = is_autocast_enabled("cpu")
    try:
        torch.set_autocast_enabled("cpu", False)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", enabled)


def call_in(
    dtype: torch.dtype, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Stock gets the call as it is if it names a dtype, or if an unusual operand needs a cast."""
    given = [*args, *kwargs.values()]
    others = [tensor for tensor in floats_in(given) if tensor.dtype != dtype]
    if not others:
        return _without_autocast(function, args, kwargs)
    if torch.dtype in [type(x) for x in given] or False in [is_ordinary(x) for x in others]:
        return function(*args, **kwargs)
    return cast_and_call(dtype, name, function, args, kwargs)


def cast_and_call(
    dtype: torch.dtype, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    given = [*args, *kwargs.values()]
    stateful = name in _STATEFUL
    # Stock's 16-bit normalisations take float32 statistics, which must not be rounded.
    cast = [
        x if stateful and dtype != float32 and _is_vector(x) else _cast(x, dtype) for x in given
    ]
    named = dict(zip(kwargs, cast[len(args) :], strict=True))
    result = _without_autocast(function, cast[: len(args)], named)
    if stateful:
        for original, copy in zip(given, cast, strict=True):
            if _is_vector(original) and copy.dtype != original.dtype and not original.requires_grad:
                original.copy_(copy)
    return result


def _is_vector(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1
