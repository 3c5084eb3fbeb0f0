"""Puts a captured ``forward`` in front of a model's own."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from mixprec._core import integration
from mixprec._core.checks import check_flag, check_model, gist
from mixprec._core.commits import finish
from mixprec._core.methods import bind_descriptor, function_behind
from mixprec._torch.modules import has_forward_hooks, has_global_hooks
from mixprec._torch.tracing import is_intercepted

_Model = TypeVar("_Model", bound=Module)
# A model that keeps changing is better off with guards, which keep a graph for each of its states.
_WATCHED_STARTS = 3
_starting = threading.Lock()


class CompiledForward:
    """A model's ``forward`` attribute. A deep copy of the model captures graphs of its own."""

    def __init__(
        self, model: Module, replaced: Callable[..., Any] | None, logits: bool = True
    ) -> None:
        self.model, self.logits = model, logits
        self.replaced = replaced  # an attribute that already hid the class's `forward`
        self._ordinary = bind_descriptor(model, "forward") if replaced is None else replaced
        self._captures: Any = None
        self._starts = 0
        self._has_added_hooks = False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self.model, self.replaced, self.logits)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The ordinary forward. Libraries choose their arguments by its signature."""
        if self._ordinary is not None:
            return self._ordinary
        return type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__func__", "__self__"):
            return getattr(self.__wrapped__, name)
        if name in ("__code__", "__name__"):
            return getattr(function_behind(self.__wrapped__), name)
        if name == "__globals__":
            raise AttributeError("torch.jit.script cannot take a compiled model; revert it first")
        raise AttributeError(name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_intercepted() or has_global_hooks():
            return self.run_eagerly(*args, **kwargs)
        if (
            not self.model.training
            and torch.is_grad_enabled()
            and any(p.requires_grad for p in self.model.parameters())
        ):
            self._warn_once(
                "prepares for a backward pass while gradients are on; "
                "for inference, call it under torch.no_grad()"
            )
        from mixprec._compile.captures import Outdated  # It imports Dynamo.
        from mixprec._torch.capture import MAX_GRAPHS, TooManyGraphs, is_capture_error

        captures = self._captures
        if captures is None or not captures.follow_weights():
            captures = self._start_over(captures, is_whole=True)
        if not captures.is_whole:
            return captures.run(args, kwargs)
        try:
            return captures.run(args, kwargs)
        except Outdated:
            self._start_over(captures, is_whole=True)
            return self(*args, **kwargs)
        except TooManyGraphs:
            cause = f"its calls need more than {MAX_GRAPHS} graphs"
        except Exception as error:
            if not is_capture_error(error):
                raise
            cause = gist(error)
        if self.model.training:  # A checkpoint around it must draw the same masks each time.
            pieces = self._new_captures(is_whole=False)
            result, self._captures = pieces.run(args, kwargs), pieces
            self._warn_of_pieces(cause)
            return result
        hooks = self._count_hooked()
        # Nothing has run yet. If the input is at fault, this raises the usual error.
        result = self.run_eagerly(*args, **kwargs)
        # transformers installs some when they are first needed, which Dynamo cannot follow.
        if self._count_hooked() > hooks and not self._has_added_hooks:
            self._has_added_hooks = True
            return result
        self._start_over(captures, is_whole=False)
        self._warn_of_pieces(cause)
        return result

    def _warn_of_pieces(self, cause: str) -> None:
        self._warn_once(f"cannot be captured as one graph ({cause}), so parts of it run eagerly", 4)

    def _new_captures(self, is_whole: bool) -> Any:
        from mixprec._compile.captures import Captures

        self._starts += 1
        return Captures(self.model, self.run_eagerly, is_whole, self._starts <= _WATCHED_STARTS)

    def _start_over(self, old: Any, is_whole: bool) -> Any:
        with _starting:
            if self._captures is old:
                self._captures = self._new_captures(is_whole)
            return self._captures

    def _count_hooked(self) -> int:
        return sum(map(has_forward_hooks, self.model.modules()))

    def run_eagerly(self, *args: Any, **kwargs: Any) -> Any:
        if self._ordinary is not None:
            result = self._ordinary(*args, **kwargs)
        else:
            result = type(self.model).forward(self.model, *args, **kwargs)
        return result if self.logits else integration.active.without_logits(result, kwargs)

    def _warn_once(self, problem: str, stacklevel: int = 3) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(
                f"the compiled {type(self.model).__name__} {problem}", stacklevel=stacklevel
            )


def compile(model: _Model, *, logits: bool = True) -> _Model:
    """Fuses the model's calls, in place, and returns the model.

    Inference runs as native programs, and training as fused operators under autograd. The precision
    is that of the layers, so `quantize` or `convert` the model too. With ``logits=False``, a
    language model that is given labels returns no logits, and never holds them. `revert` undoes it.
    """
    check_model(model)
    check_flag("logits", logits)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("compile cannot look into TorchScript; pass the model it was made from")
    forwards = []
    parts: list[Module] = [model, *integration.active.called_alone(model)]
    for part in dict.fromkeys(parts):
        old = vars(part).get("forward")
        keeps_logits = logits or not integration.active.is_language_model(part)
        if not isinstance(old, CompiledForward):
            forwards.append(CompiledForward(part, old, keeps_logits))
        elif old.logits != keeps_logits:
            forwards.append(CompiledForward(part, old.replaced, keeps_logits))
    finish(lambda: [vars(each.model).update(forward=each) for each in forwards])
    return model


def uncompile(modules: Iterable[Module]) -> None:
    for module in modules:
        if isinstance(forward := vars(module).get("forward"), CompiledForward):
            if forward.replaced is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = forward.replaced
