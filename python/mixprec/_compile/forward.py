"""Puts a captured ``forward`` in front of a model's own."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from mixprec._core import integration
from mixprec._core.checks import check_model
from mixprec._core.commits import finish
from mixprec._torch.tracing import is_intercepted

_Model = TypeVar("_Model", bound=Module)
_CAUSE_LENGTH = 300  # Dynamo's errors go on for pages.


class CompiledForward:
    """A model's ``forward`` attribute. A copy of the model captures graphs of its own."""

    def __init__(self, model: Module, replaced: Callable[..., Any] | None) -> None:
        self.model = model
        self.replaced = replaced  # an attribute that already hid the class's `forward`
        self._captured: dict[bool, Callable[..., Any]] = {}  # by whether it is one graph
        self._is_whole = True
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self.model, self.replaced)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The ordinary forward. Libraries choose their arguments by its signature."""
        if self.replaced is not None:
            return self.replaced
        return type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__func__", "__self__", "__code__", "__name__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_intercepted():
            return self.run_eagerly(*args, **kwargs)
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.model.parameters()):
            if not self.model.training:
                self._warn_once(
                    "runs eagerly while gradients are on; call it under torch.no_grad()"
                )
            return self.run_eagerly(*args, **kwargs)
        from mixprec._torch.capture import CAPTURE_ERRORS, capture_settings

        if not self._is_whole:
            with capture_settings(suppress_errors=True):
                return self._capture(False)(*args, **kwargs)
        try:
            with (
                capture_settings(suppress_errors=False),
                integration.active.growing_cache(args, kwargs),
            ):
                return self._capture(True)(*args, **kwargs)
        except CAPTURE_ERRORS as error:
            cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:_CAUSE_LENGTH]
        # Nothing has run yet. If the input is at fault, this raises the usual error.
        result = self.run_eagerly(*args, **kwargs)
        self._is_whole = False
        self._warn_once(f"cannot be captured as one graph ({cause}), so parts of it run eagerly")
        return result

    def run_eagerly(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _capture(self, is_whole: bool) -> Callable[..., Any]:
        if is_whole not in self._captured:
            from mixprec._compile.backend import backend

            def call(*args: Any, **kwargs: Any) -> Any:
                return self.run_eagerly(*args, **kwargs)

            # Dynamo limits the graphs of each code object, so models may not share one.
            call.__code__ = call.__code__.replace()
            self._captured[is_whole] = torch.compile(
                call, backend=backend, dynamic=True, fullgraph=is_whole
            )
        return self._captured[is_whole]

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"the compiled {type(self.model).__name__} {problem}", stacklevel=3)


def compile(model: _Model) -> _Model:
    """Fuses the model's inference, in place, and returns the model.

    A call without gradients is captured, and then runs as native programs. The precision is that of
    the layers, so `quantize` or `convert` the model too. `revert` undoes it.
    """
    check_model(model)
    parts: list[Module] = [model, *integration.active.called_alone(model)]
    forwards = [
        CompiledForward(part, vars(part).get("forward"))
        for part in dict.fromkeys(parts)
        if not isinstance(vars(part).get("forward"), CompiledForward)
    ]
    finish(lambda: [vars(each.model).update(forward=each) for each in forwards])
    return model


def uncompile(modules: Iterable[Module]) -> None:
    for module in modules:
        if isinstance(forward := vars(module).get("forward"), CompiledForward):
            if forward.replaced is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = forward.replaced
