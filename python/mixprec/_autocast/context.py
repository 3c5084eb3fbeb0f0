"""The ``autocast`` context manager and decorator."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils._contextlib import context_decorator

from .._arguments import Precision, parse_numerics
from .._recipes import DelayedScaling, Recipe
from .regions import Region, Setting, overrides_of, regions
from .replay import NOT_IN_BACKWARD, current_checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])

_TORCH_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def _torch_autocast(dtype: torch.dtype, enabled: bool) -> Iterator[None]:
    # torch.compile can trace torch.autocast in a with statement, but not a call of its __enter__.
    with torch.autocast("cpu", dtype=dtype, enabled=enabled):
        yield


class autocast:
    """Set the precision of converted layers in a region of this thread.

    bf16 and fp16 also enter ``torch.autocast``; fp8 leaves dtypes alone. ``enabled=False``
    means stock maths. ``calibrating=True`` runs stock maths too, and adds one step to the
    histories of a DelayedScaling ``recipe`` on every call.

    The object holds no state of its own, so it may be reused, nested and shared by threads.
    """

    def __init__(
        self,
        precision: Precision = "bf16",
        enabled: bool = True,
        recipe: Recipe | None = None,
        level: str = "O1",
        allow: Collection[str] = (),
        deny: Collection[str] = (),
        *,
        calibrating: bool = False,
    ) -> None:
        numerics = parse_numerics(precision, recipe)
        for name, flag in (("enabled", enabled), ("calibrating", calibrating)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        if level != "O1":
            raise ValueError(f"level must be 'O1', the only level supported, got {level!r}")
        for name, operators in (("allow", allow), ("deny", deny)):
            if operators:
                raise ValueError(f"{name} must be empty: operator lists are not supported")
        if calibrating and not isinstance(recipe, DelayedScaling):
            raise ValueError("calibrating=True needs precision 'fp8' and a DelayedScaling recipe")
        self._setting = Setting(numerics if enabled or calibrating else None, calibrating)
        self._dtype = _TORCH_AUTOCAST_DTYPES.get(numerics.precision)
        self._enabled = enabled

    def __enter__(self) -> None:
        outer = regions.innermost
        suspendable = self._enabled and self._dtype is not None
        overrides = overrides_of(outer).under(self._setting, suspendable)
        torch_autocast = None
        if self._dtype is not None:
            torch_autocast = _torch_autocast(self._dtype, self._enabled)
            torch_autocast.__enter__()
        if torch.compiler.is_compiling():
            graph_task, checkpoint = NOT_IN_BACKWARD, None
        else:
            graph_task, checkpoint = torch._C._current_graph_task_id(), current_checkpoint()
        regions.innermost = Region(
            outer, self._setting, suspendable, overrides, torch_autocast, graph_task, checkpoint
        )

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        region = regions.innermost
        if region is None:
            raise RuntimeError("mixprec.autocast was left by a thread that had not entered it")
        regions.innermost = region.outer
        if region.torch_autocast is not None:
            region.torch_autocast.__exit__(None, None, None)

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("autocast is per thread, so it cannot decorate an async function")
        if inspect.isgeneratorfunction(function):
            return cast(_Function, context_decorator(lambda: self, function))

        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with _entered(self):
                return function(*args, **kwargs)

        return cast(_Function, decorated)


class _entered:
    """Stands in for a region: torch.compile enters only contexts created in the traced code."""

    def __init__(self, region: autocast) -> None:
        self._region = region

    def __enter__(self) -> None:
        self._region.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._region.__exit__(kind, error, traceback)
