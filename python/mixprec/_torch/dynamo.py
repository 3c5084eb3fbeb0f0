"""Keeps torch.compile out of functions, without importing Dynamo."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
