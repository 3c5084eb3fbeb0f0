"""Finds the activation checkpoints that are running, to put a context around their recompute.

Without it a functional call would be recomputed, and so differentiated, in another precision.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch._C._autograd import _top_saved_tensors_default_hooks


class _Within:
    def __init__(self, context: AbstractContextManager[None], function: Callable[..., Any]) -> None:
        self._context, self._function = context, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context:
            return self._function(*args, **kwargs)


def _running_checkpoints() -> Iterator[tuple[Any, str]]:
    """Objects that may hold a function to recompute, each with that attribute's name."""
    hooks = _top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook"):
        for cell in hooks[0].__closure__ or ():
            yield cell.cell_contents, "recompute_fn"
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        # The reentrant kind, whose attribute other libraries' versions have kept.
        if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            yield frame.f_locals.get("ctx"), "run_function"
        elif code.co_name == "checkpoint" and "gen" in code.co_varnames:
            paused = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if paused is not None:
                yield paused.f_locals.get("new_frame"), "recompute_fn"
        frame = frame.f_back


def wrap_recomputes(new_context: Callable[[], AbstractContextManager[None]]) -> None:
    """Each checkpoint keeps the first context that it is given."""
    for holder, attribute in _running_checkpoints():
        function = getattr(holder, attribute, None)
        if callable(function) and not isinstance(function, _Within):
            setattr(holder, attribute, _Within(new_context(), function))
