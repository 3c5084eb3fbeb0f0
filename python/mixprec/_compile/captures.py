"""The graphs that Dynamo has captured of one model."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn import Module

from mixprec._compile.backend import backend
from mixprec._compile.calls import tensor_of
from mixprec._compile.leaves import Leaves, using
from mixprec._core import integration
from mixprec._core.watch import Watch
from mixprec._torch.capture import capture_settings, without_capturing
from mixprec._torch.compile_in_place import compile_apart
from mixprec._torch.dynamo import constant_when_compiled
from mixprec._torch.guards import hand_over, is_idle

NOTICE_SECONDS = 3.0


class _NoGraph(BaseException):
    """The call fits no graph, and nothing has run. It is no error of the model's."""


class Outdated(BaseException):
    """The modules have changed since the graphs were captured, and nothing has run."""


class _Call:
    """One thread's attempt to call the model."""

    def __init__(self, captures: "Captures", may_capture: bool) -> None:
        self.captures, self.may_capture = captures, may_capture
        self.notice: threading.Timer | None = None  # from when it begins to capture
        self.has_gradients = True  # of the graph

    def begin_capture(self) -> None:
        self.captures.lookups_may_begin.set()
        if self.notice is None:  # Dynamo may start over.
            name, log = self.captures.name, logging.getLogger("mixprec")
            message = f"mixprec is capturing a graph of {name}, for this and later calls like it"
            self.notice = threading.Timer(NOTICE_SECONDS, log.warning, [message])
            self.notice.daemon = True
            self.notice.start()

    def end_notice(self) -> None:
        if self.notice is not None:
            self.notice.cancel()
            if self.notice.is_alive():
                self.notice.join()


class _Thread(threading.local):
    call: Any = None


# Dynamo never lets go of the functions below, so they find the model through this.
_current = _Thread()


@constant_when_compiled
def _begin_capture() -> None:
    """Dynamo calls it while it captures, and leaves it out of the graph."""
    _current.call.begin_capture()


def _fuse(module: GraphModule, inputs: list[Any], **_: Any) -> Callable[..., Any]:
    tensors = (tensor_of(node) for node in module.graph.nodes)
    call = _current.call
    call.has_gradients = any(x is not None and x.grad_fn is not None for x in tensors)
    run = backend(module, inputs)
    call.end_notice()
    return run


def _choose_guards(guards: list[Any]) -> list[bool]:
    call = _current.call
    has_gradients = call.has_gradients or not call.captures.is_whole
    needed = [x for x in guards if not is_idle(x, has_gradients)]
    kept = set(map(id, call.captures.unwatched(needed)))
    return [id(x) in kept for x in guards]


class Captures:
    """If `is_whole`, each call is one graph. If not, some code runs eagerly between graphs.

    If it `watches`, the graphs have no guards on code, or on their modules' classes, hooks and
    constants: they all end when one of those changes.
    """

    def __init__(
        self, model: Module, forward: Callable[..., Any], is_whole: bool, watches: bool
    ) -> None:
        self.is_whole, self.name = is_whole, type(model).__name__
        self._lock = threading.RLock()  # Or threads that start together would each capture.
        self._callers: set[object] = set()
        self.lookups_may_begin = threading.Event()
        self.lookups_may_begin.set()
        # Between graphs, anything could replace a weight after it was looked at.
        self._leaves = Leaves(model, watches) if is_whole else None
        self._model, self._watch = model, Watch() if is_whole and watches else None

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                _begin_capture()
            elif not _current.call.may_capture:
                raise _NoGraph
            else:  # Dynamo is switched off, so no capture will let lookups through again.
                _current.call.captures.lookups_may_begin.set()
            return forward(*args, **kwargs)

        options = {"guard_filter_fn": _choose_guards}
        self._call = compile_apart(
            call, backend=_fuse, dynamic=True, fullgraph=is_whole, options=options
        )

        self._known = without_capturing(call)

    def unwatched(self, guards: list[Any]) -> list[Any]:
        if self._watch is None:
            return guards
        taken = hand_over(guards, "forward.__self__.model", self._model, globals(), self._watch)
        kept = [x for x, is_taken in zip(guards, taken, strict=True) if not is_taken]
        self._watch.commit()
        return kept

    def follow_weights(self) -> bool:
        return self._leaves is None or self._leaves.follow_weights()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_whole:
            with capture_settings():
                return self._attempt(True, args, kwargs)
        caller = object()
        try:
            self._callers.add(caller)
            self.lookups_may_begin.wait()
            with integration.active.growing_cache(args, kwargs):
                with contextlib.suppress(_NoGraph):
                    return self._attempt(False, args, kwargs)
                return self._capture(args, kwargs)
        finally:
            self._callers.discard(caller)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Holds up new lookups, and first repeats its own once for each other caller.

        Each lookup reorders Dynamo's graphs, so theirs may have hidden a graph that fits.
        """
        with self._lock, capture_settings():
            try:
                self.lookups_may_begin.clear()
                for _ in range(len(self._callers) - 1):
                    with contextlib.suppress(_NoGraph):
                        return self._attempt(False, args, kwargs)
                return self._attempt(True, args, kwargs)
            finally:
                self.lookups_may_begin.set()

    def _attempt(self, may_capture: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Only now, since another thread may have captured while this one waited.
        if self._watch is not None and not self._watch.holds():
            raise Outdated
        outer, call = _current.call, _Call(self, may_capture)
        try:
            _current.call = call
            with using(self._leaves):
                return (self._call if may_capture else self._known)(*args, **kwargs)
        finally:
            _current.call = outer
            call.end_notice()
