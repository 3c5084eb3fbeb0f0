"""The torch function mode through which a region reaches plain functional calls."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .._ops import Numerics
from .._ops.numerics import FLOAT_DTYPES
from .casts import call_in
from .lists import ATTENTION_LAYER, name_of
from .products import HANDLERS
from .regions import NO_OVERRIDES, Overrides, Setting, regions

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def _without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy that runs its body under a mode, where the original hands the whole call over."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


_attention_layer = _without_dispatch(F.multi_head_attention_forward)


def _suits_kernels(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(_suits_kernels(item) for item in value)
    if not isinstance(value, Tensor):
        return not isinstance(value, (torch.dtype, torch.fx.Proxy))
    if type(value) not in _ORDINARY_TYPES or value.is_nested or value.layout != torch.strided:
        return False
    return value.is_cpu and value.dtype in FLOAT_DTYPES


def _on_our_kernels(name: str, numerics: Numerics, function: Any, args: Any, kwargs: Any) -> Any:
    operands, options = args, {key: value for key, value in kwargs.items() if key != "out"}
    if name == "scaled_dot_product_attention":  # Its mask may be boolean.
        checked = [*args[:3], *(value for key, value in options.items() if key != "attn_mask")]
    else:
        checked = [*args, *options.values()]
    if not _suits_kernels(checked):
        return None
    if name == "matmul" and function is Tensor.__rmatmul__:
        operands = args[::-1]
    return HANDLERS[name](numerics, *operands, **options)


class FunctionalCalls(TorchFunctionMode):
    """Has no state: ``regions.calls`` says what to do. A thread needs it on its stack once."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, setting = name_of(function), regions.calls.current()
        if is_compiling():
            # Dynamo would trace into this method's body, and cannot follow its call of super().
            function = torch.unflatten if function is Tensor.unflatten else function
        elif regions.observer is not None and name and name != ATTENTION_LAYER:
            return regions.observer.watch_call(name, self._run, setting, function, args, kwargs)
        return self._run(name, setting, function, args, kwargs)[0]

    def _run(
        self, name: str, setting: Setting | None, function: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Numerics | None]:
        """The result, and the numerics if our kernels computed it."""
        if setting is None or (name not in setting.allowed and name not in setting.denied):
            return function(*args, **kwargs), None
        numerics = setting.numerics
        if numerics is None or kwargs.get("out") is not None or kwargs.get("inplace"):
            return function(*args, **kwargs), None
        if name in setting.denied:
            if numerics.precision == "fp8":
                return function(*args, **kwargs), None
            return call_in(torch.float32, name, function, args, kwargs), None
        if name == ATTENTION_LAYER:
            with self:
                return _attention_layer(*args, **kwargs), None
        if name not in HANDLERS:
            dtype = torch.bfloat16 if numerics.precision == "bf16" else torch.float16
            return call_in(dtype, name, function, args, kwargs), None
        result = _on_our_kernels(name, numerics, function, args, kwargs)
        return (function(*args, **kwargs), None) if result is None else (result, numerics)


def is_watching() -> bool:
    """False outside regions, and during a backward pass that was started in one."""
    return any(isinstance(mode, FunctionalCalls) for mode in _get_current_function_mode_stack())


def calls_in_force() -> Overrides:
    return regions.calls if is_watching() else NO_OVERRIDES
