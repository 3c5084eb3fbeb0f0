"""Times the parts of the graphs that this thread runs."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import GraphModule, Interpreter, Node

REASON = "mixprec_reason"  # the key of a stock node's `meta` that says why it is one


class Part(NamedTuple):
    """One step of a program, or one call in stock."""

    name: str
    reason: str | None  # why it is not fused, or None if it is
    seconds: float


class _Thread(threading.local):
    parts: list[Part] | None = None


current = _Thread()


@contextlib.contextmanager
def timed_parts() -> Iterator[list[Part]]:
    outer, current.parts = current.parts, []
    try:
        yield current.parts
    finally:
        current.parts = outer


class TimedRun(Interpreter):
    """Programs time their own steps."""

    def __init__(self, module: GraphModule, parts: list[Part]) -> None:
        super().__init__(module)
        self.extra_traceback, self._parts = False, parts

    def run_node(self, node: Node) -> Any:
        start = time.perf_counter()
        result = super().run_node(node)
        if REASON in node.meta:
            name = getattr(node.target, "__name__", str(node.target))
            self._parts.append(Part(name, node.meta[REASON], time.perf_counter() - start))
        return result
