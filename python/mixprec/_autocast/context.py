"""The ``autocast`` context manager and decorator."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from mixprec._accelerate.advice import usage
from mixprec._autocast.calls import is_intercepting, set_intercepting
from mixprec._autocast.lists import Operators, parse_lists
from mixprec._autocast.replay import Replay, check_replay, replay_in_backward
from mixprec._core.checks import check_flag
from mixprec._core.numerics import DTYPES_16_BIT, Precision, parse_numerics
from mixprec._core.precedence import Setting
from mixprec._core.recipes import DelayedScaling, Recipe
from mixprec._core.state import NO_OVERRIDES, Overrides, Region, thread, update_thread
from mixprec._torch.autograd import decorate_generator
from mixprec._torch.dynamo import never_compiled_alone

_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextlib.contextmanager
def _torch_autocast(dtype: torch.dtype, enabled: bool) -> Iterator[None]:
    # torch.compile can trace torch.autocast in a with statement, but not a call of its __enter__.
    with torch.autocast("cpu", dtype=dtype, enabled=enabled):
        yield


def _nested(outer: Overrides, setting: Setting, suspendable: bool) -> Overrides:
    """The overrides inside one more region."""
    return Overrides(setting, outer.without_torch_autocast if suspendable else setting)


def _leave(checks: bool) -> None:
    """Leaves the innermost region. Until its last line it may be interrupted and repeated."""
    region = thread.state.region
    if region is None:
        raise RuntimeError("mixprec.autocast was left by a thread that had not entered it")
    if region.pushed_mode:
        set_intercepting(False)
    if region.torch_autocast is not None:
        region.torch_autocast.__exit__(None, None, None)
    if checks:
        check_replay()
    update_thread(region=region.outer, functions=region.functions_outside)


def _leave_until(outer: Region | None) -> None:
    while thread.state.region is not None and thread.state.region is not outer:
        _leave(False)


class autocast:
    """Set the precision of layers and functional calls in a region of this thread.

    bf16 and fp16 also enter ``torch.autocast``; fp8 leaves dtypes alone. ``enabled=False``
    means stock maths. ``calibrating=True`` runs stock maths too, and adds one step to the
    histories of a DelayedScaling ``recipe`` on every call.

    ``level`` is "O0" (stock maths), "O1" (sensitive operators in float32) or "O2". ``allow`` and
    ``deny`` move operators, given by name or as torch functions, into and out of the precision.

    The object holds no state of its own, so it may be reused, nested and shared by threads.
    """

    _reaches_functions = True

    def __init__(
        self,
        precision: Precision = "bf16",
        enabled: bool = True,
        recipe: Recipe | None = None,
        level: str = "O1",
        allow: Operators = (),
        deny: Operators = (),
        *,
        calibrating: bool = False,
    ) -> None:
        numerics = parse_numerics(precision, recipe)
        if numerics.precision == "int8":
            raise ValueError(
                "a region has no precision 'int8': call mixprec.convert(model, 'int8') to train, "
                "or mixprec.quantize(model, 'int8') to freeze"
            )
        check_flag("enabled", enabled)
        check_flag("calibrating", calibrating)
        allowed, denied = parse_lists(numerics.precision, level, allow, deny)
        enabled = enabled and level != "O0"
        if calibrating and not isinstance(recipe, DelayedScaling):
            raise ValueError("calibrating=True needs precision 'fp8' and a DelayedScaling recipe")
        if enabled and not calibrating:
            self._setting = Setting(numerics, False, allowed, denied)
        else:
            self._setting = Setting(numerics if calibrating else None, calibrating)
        self._dtype = DTYPES_16_BIT.get(numerics.precision)

    @property
    def allowed(self) -> frozenset[str]:
        """The operators that run in the region's precision."""
        return self._setting.allowed

    @property
    def denied(self) -> frozenset[str]:
        """The operators that are kept out of it."""
        return self._setting.denied

    @staticmethod
    def context_fn() -> tuple[contextlib.AbstractContextManager[None], Replay]:
        """For ``torch.utils.checkpoint``: recomputes under the regions that are open now."""
        return contextlib.nullcontext(), Replay()

    @never_compiled_alone
    def __enter__(self) -> None:
        replay_in_backward()
        setting, dtype, outer = self._setting, self._dtype, thread.state.region
        enables_autocast = dtype is not None and setting.numerics is not None
        layers = _nested(NO_OVERRIDES if outer is None else outer.layers, setting, enables_autocast)
        intercepting, outside = is_intercepting(), thread.state.functions
        functions, pushes_mode = outside if intercepting else NO_OVERRIDES, False
        if self._reaches_functions:
            functions = _nested(functions, setting, enables_autocast)
            pushes_mode = not intercepting and len(setting.allowed) + len(setting.denied) > 0
        followed = functions.with_torch_autocast
        takes_products = followed is not None and len(followed.allowed) > 0
        if takes_products:
            usage.has_region = True
        torch_autocast: Any = None
        if dtype is not None and is_compiling():
            torch_autocast = _torch_autocast(dtype, enables_autocast)
        elif dtype is not None:
            # Unlike torch.autocast, an ExitStack may be left twice, or before it holds anything.
            torch_autocast = contextlib.ExitStack()
        region = Region(outer, layers, takes_products, torch_autocast, outside, pushes_mode)
        try:
            update_thread(region=region, functions=functions)
            if dtype is not None and is_compiling():
                torch_autocast.__enter__()
            elif dtype is not None:
                torch_autocast.enter_context(torch.autocast("cpu", dtype, enables_autocast))
            if pushes_mode:
                set_intercepting(True)
        except BaseException:
            _leave_until(outer)
            raise

    @never_compiled_alone
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            _leave(kind is None)
        except BaseException:
            _leave(False)
            raise

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("autocast is per thread, so it cannot decorate an async function")
        if inspect.isgeneratorfunction(function):
            return cast(_Function, decorate_generator(lambda: self, function))

        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            outer = thread.state.region
            try:
                with _entered(self):
                    return function(*args, **kwargs)
            except BaseException:  # An interrupt may have come before __exit__ began.
                _leave_until(outer)
                raise

        return cast(_Function, decorated)


class autocast_for_layers(autocast):
    """A region that only converted layers follow."""

    _reaches_functions = False


class _entered:
    """Stands in for a region: torch.compile enters only contexts created in the traced code."""

    def __init__(self, region: autocast) -> None:
        self._region = region

    def __enter__(self) -> None:
        self._region.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._region.__exit__(kind, error, traceback)
