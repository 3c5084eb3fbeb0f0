"""Per-thread switches of the operators: exact mode, and the record of what ran."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from mixprec import _C


def _exact_by_environment() -> bool:
    value = os.environ.get("MIXPREC_EXACT", "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ValueError(f"MIXPREC_EXACT must be 0 or 1, got {value!r}")
    return value in ("1", "true")


ALWAYS_EXACT = _exact_by_environment()


class Product(NamedTuple):
    """One matrix product that ran."""

    kernel: str
    backend: str
    reason: str
    redone: float  # the share of outputs that the guard computed again with FMA


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # For forward calls. While activations are recomputed, it is what their forward pass had.
        self.exact = False
        # What it was outside each block that is open.
        self.exact_outside: tuple[bool, ...] = ()
        self.records: list[list[Product]] = []


thread_state = _state = _ThreadState()


class exact(contextlib.ContextDecorator):
    """Rules out the block-integer route in this thread, and in the backward pass of its calls."""

    def __enter__(self) -> None:
        _state.exact, _state.exact_outside = True, (*_state.exact_outside, _state.exact)

    def __exit__(self, *exception: object) -> None:
        _state.exact, _state.exact_outside = _state.exact_outside[-1], _state.exact_outside[:-1]


@contextlib.contextmanager
def recording() -> Iterator[list[Product]]:
    """Lists the products that this thread runs. The list is complete once the block has ended."""
    records = thread_state.records
    products: list[Product] = []

    def collect(keep_listing: bool) -> None:
        taken = [Product(*trace) for trace in _C.take_traces(keep_listing)]
        for record in records:
            record.extend(taken)

    collect(True)
    records.append(products)
    try:
        yield products
    finally:
        collect(len(records) > 1)
        records.pop()
