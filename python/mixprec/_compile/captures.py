"""The graphs that Dynamo has captured of one model."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from mixprec._compile import notice
from mixprec._compile.backend import backend
from mixprec._compile.leaves import Leaves, using
from mixprec._core import integration
from mixprec._torch.capture import capture_settings, needed_guards
from mixprec._torch.compile_in_place import compile_apart


class Captures:
    """Either each call is one graph, or what cannot be captured runs eagerly between graphs."""

    def __init__(self, model: Module, forward: Callable[..., Any], is_whole: bool) -> None:
        self.is_whole, name = is_whole, type(model).__name__
        # Between graphs, anything could replace a weight after it was looked at.
        self._leaves = leaves = Leaves(model) if is_whole else None

        def call(*args: Any, **kwargs: Any) -> Any:
            notice.begin(name)
            return forward(*args, **kwargs)

        def fuse(graph: Any, inputs: list[Any], **_: Any) -> Callable[..., Any]:
            run = backend(graph, inputs, leaves)
            notice.end()
            return run

        self._call = compile_apart(
            call,
            backend=fuse,
            dynamic=True,
            fullgraph=is_whole,
            options={"guard_filter_fn": needed_guards},
        )

    def follow_weights(self) -> bool:
        return self._leaves is None or self._leaves.follow_weights()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = integration.active.growing_cache(args, kwargs) if self.is_whole else None
        with (
            capture_settings(suppress_errors=not self.is_whole),
            using(self._leaves),
            cache or contextlib.nullcontext(),
        ):
            try:
                return self._call(*args, **kwargs)
            finally:
                notice.end()
