"""Watching the calls of a model's modules, whether through ``__call__`` or ``forward``."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

# Takes the module's name, a function that makes the call, and the call's arguments.
Watcher = Callable[[str, Callable[[], Any], tuple[Any, ...]], Any]


class TooSlow(BaseException):
    """No ``except Exception`` in the user's code may catch it."""


def _watched(name: str, forward: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    @functools.wraps(forward, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return forward(*args, **kwargs)
        return watcher(name, lambda: forward(*args, **kwargs), (args, kwargs))

    return call


@contextlib.contextmanager
def watching(modules: Iterable[tuple[str, Module]], watcher: Watcher) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in modules:
            if hasattr(module, "forward"):  # A scripted one may have none.
                own = vars(module)
                if "forward" in own:
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = _watched(name, module.forward, watcher)
        yield


@contextlib.contextmanager
def outermost_calls(model: Module) -> Iterator[set[str]]:
    """Collects the names of the modules that are called from outside the model."""
    names: set[str] = set()
    running: list[str] = []

    def note(name: str, call: Callable[[], Any], _: object) -> Any:
        running.append(name)
        names.add(running[0])
        try:
            return call()
        finally:
            running.pop()

    with watching(model.named_modules(), note):
        yield names


@contextlib.contextmanager
def time_limit(model: Module, seconds: float) -> Iterator[None]:
    """Raises TooSlow at the first layer, in either pass, that comes too late."""
    deadline = time.perf_counter() + seconds

    def check(*_: object) -> None:
        if time.perf_counter() > deadline:
            raise TooSlow

    def check_first(name: str, call: Callable[[], Any], _: object) -> Any:
        check()
        return call()

    with watching(model.named_modules(), check_first), contextlib.ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_hook(check))
        yield


@contextlib.contextmanager
def without_dropout(model: Module) -> Iterator[None]:
    """Eval mode, which ``train()`` cannot end, for all but the norms that keep statistics."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if not hasattr(module, "running_mean"):
                stack.callback(setattr, module, "training", module.training)
                stack.callback(vars(module).pop, "train")
                module.training = False
                vars(module)["train"] = lambda mode=True, own=module: own
        yield
