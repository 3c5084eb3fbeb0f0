"""The torch function mode through which a region reaches plain functional calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from mixprec._autocast.attention_layer import attention_layer
from mixprec._autocast.casts import call_in, cast_and_call
from mixprec._autocast.handlers import HANDLERS, KEYWORDS
from mixprec._autocast.lists import ATTENTION_LAYER, name_of
from mixprec._autocast.operands import differ_in_dtype, floats_in, suit_kernels, suits_as_mask
from mixprec._core.numerics import DTYPES_16_BIT, Numerics
from mixprec._core.precedence import STOCK, Setting, resolve
from mixprec._core.state import NO_OVERRIDES, thread, update_thread
from mixprec._torch.autograd import in_backward
from mixprec._torch.dynamo import never_compiled_alone
from mixprec._torch.modes import (
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
)

# The products whose operands torch.autocast does not cast.
_NEVER_AUTOCAST = ("mv", "addmv", "dot", "grouped_mm")


def _product(
    name: str, numerics: Numerics, function: Any, args: Any, kwargs: Any
) -> tuple[Any, Numerics | None]:
    """Runs a product on our kernels if they take it, and else on stock's."""
    options, operands, understood = kwargs, args, True
    if kwargs:
        options = {key: value for key, value in kwargs.items() if key != "out"}
        operands, understood = [*args, *options.values()], KEYWORDS.issuperset(options)
    if name == "scaled_dot_product_attention":
        mask = args[3] if len(args) > 3 else options.get("attn_mask")
        if mask is not None:
            query = args[0] if args else options.get("query")
            understood = understood and suits_as_mask(mask, query)
            operands = [*args[:3], *args[4:], *[options[k] for k in options if k != "attn_mask"]]
    if name == "grouped_mm":  # Its handler checks the offsets.
        operands = [*args[:2], *args[3:], *[options[k] for k in options if k != "offs"]]
    if not understood or not suit_kernels(operands):
        return function(*args, **kwargs), None
    if name == "matmul" and function is Tensor.__rmatmul__:
        result = HANDLERS[name](numerics, *operands[::-1])
    else:
        result = HANDLERS[name](numerics, *args, **options)
    if result is not None:
        return result, numerics
    stock_casts = torch.is_autocast_enabled("cpu") and name not in _NEVER_AUTOCAST
    if not stock_casts and differ_in_dtype(operands):
        return call_in(torch.float32, name, function, args, kwargs), None
    return function(*args, **kwargs), None


def _in_one_dtype(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """Repeats a call that stock refused in a custom function's backward.

    What that function saved may be float32 here where torch.autocast would have made it 16-bit.
    """
    in_place = not name and getattr(function, "__name__", "").partition(".")[0].endswith("_")
    written = floats_in(args[:1] if in_place else [kwargs.get("out")])
    dtype = written[0].dtype if written else torch.float32
    return cast_and_call(dtype, name, function, args, kwargs)


def _may_mix_dtypes(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a failed call may have failed for that. Only trying tells which operators mind."""
    return (
        in_backward()
        and function not in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        and differ_in_dtype([*args, *kwargs.values()])
    )


class FunctionalCalls(TorchFunctionMode):
    """It has no state of its own, so one on a thread's stack serves all of its regions."""

    # Dynamo would reuse one call's graph for another method, such as sin's for cos.
    @never_compiled_alone
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        setting = resolve() if name else STOCK
        if is_compiling():
            # Dynamo would trace into this method's body, and cannot follow its call of super().
            function = torch.unflatten if function is Tensor.unflatten else function
            return self._run(name, setting, function, args, kwargs)[0]
        observer = thread.state.observer
        if observer is not None and name and name != ATTENTION_LAYER:
            return observer.watch_call(name, self._run, setting, function, args, kwargs)
        listed = name in setting.allowed or name in setting.denied
        if listed and kwargs.get("out") is None:
            return self._run(name, setting, function, args, kwargs)[0]
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            if not _may_mix_dtypes(function, args, kwargs):
                raise
        return _in_one_dtype(name, function, args, kwargs)

    def _run(
        self, name: str, setting: Setting, function: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Numerics | None]:
        """The result, and the numerics if our kernels computed it."""
        if name not in setting.allowed and name not in setting.denied:
            return function(*args, **kwargs), None
        numerics = setting.numerics
        if numerics is None or kwargs.get("out") is not None or kwargs.get("inplace"):
            return function(*args, **kwargs), None
        if name in setting.denied:
            if numerics.precision == "fp8":
                return function(*args, **kwargs), None
            return call_in(torch.float32, name, function, args, kwargs), None
        if name in HANDLERS:
            return _product(name, numerics, function, args, kwargs)
        if name != ATTENTION_LAYER:
            return call_in(DTYPES_16_BIT[numerics.precision], name, function, args, kwargs), None
        result = None
        if suit_kernels(args[:3]):
            with self:
                result = attention_layer(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result, None


def is_intercepting() -> bool:
    """Whether the mode is on the stack.

    It is not outside regions, nor inside a call that it passed on to stock, such as ``backward``.
    """
    modes = [function_mode_at(index) for index in range(function_mode_count())]
    return any(isinstance(mode, FunctionalCalls) for mode in modes)


def set_intercepting(wanted: bool) -> None:
    """Pushes or pops the mode. It is safe to repeat."""
    if wanted == is_intercepting():
        return
    if wanted:
        push_function_mode(FunctionalCalls())
    else:
        pop_function_mode()


def function_setting() -> Setting:
    """What a functional call would follow here."""
    return resolve() if is_intercepting() else STOCK


def call_unintercepted(function: Callable[..., Any], *arguments: Any) -> Any:
    """A region must not apply its lists to a layer's own steps, or pay for looking at each."""
    count = function_mode_count()
    if count == 0:
        return function(*arguments)
    if not isinstance(function_mode_at(count - 1), FunctionalCalls):  # Another mode is on top.
        functions = thread.state.functions
        try:
            update_thread(functions=NO_OVERRIDES)
            return function(*arguments)
        finally:
            update_thread(functions=functions)
    mode = pop_function_mode()
    try:
        return function(*arguments)
    finally:
        push_function_mode(mode)
