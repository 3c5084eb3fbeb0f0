"""Keeps torch.compile out of functions, without importing Dynamo."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mixprec._torch.imports import after_import
from mixprec._torch.lookup import private_or

_Function = TypeVar("_Function", bound=Callable[..., Any])


def disable(function: _Function) -> _Function:
    """``torch.compiler.disable``, which imports Dynamo only when the function is first called."""
    return private_or("torch:_disable_dynamo", torch.compiler.disable)(function)


def constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the second it takes to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def cached_constant(function: _Function) -> _Function:
    """``functools.cache``, which torch.compile would skip with a warning."""
    cached = functools.cache(function)
    wrapper: Any = functools.wraps(function)(lambda *arguments: cached(*arguments))
    return constant_when_compiled(wrapper)


def never_compiled_alone(function: _Function) -> _Function:
    """Between graphs it runs eagerly, with all that it calls. Dynamo may still inline it."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):
        return disable(function)  # As safe, but a graph then breaks at each call.
    return function


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """If torch has dropped the call, ``torch.compile`` refuses the name."""

    def register(dynamo: Any) -> None:
        try:
            if hasattr(dynamo, "register_backend"):
                dynamo.register_backend(backend, name=name)
        except AssertionError:  # Listing the names first would import every backend.
            message = (
                f"torch.compile already has a backend {name!r}, and keeps it: ours is 'mixprec'"
            )
            warnings.warn(message, stacklevel=1)

    after_import("torch._dynamo", register)
