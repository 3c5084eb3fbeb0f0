"""The precision state: one immutable value for each thread, and one for the process.

A change assigns a new value, so an interrupt cannot leave half of it. torch.compile traces
``thread.state``, and guards on the fields that it reads. ``precedence.resolve`` says what follows
from the two values and a layer's own setting.
"""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

# Takes an ATen operator's arguments. It returns None to leave the call to the stock kernel, which
# is how unusual and invalid calls keep stock's results and errors.
Kernel = Callable[..., Any]


class Replacement(NamedTuple):
    """What runs in place of stock's kernels, for operands of one dtype."""

    source: str  # who asked for it, in words that `report` prints
    kernels: Mapping[str, Kernel]  # by operator


class ProcessState(NamedTuple):
    """What holds in every thread."""

    exact: bool  # MIXPREC_EXACT, which is what each thread's `exact` starts as
    replacements: Mapping[torch.dtype, Replacement]


class Overrides(NamedTuple):
    """The ``Setting`` that the open regions ask for, or None if they ask for nothing.

    There are two answers because turning ``torch.autocast`` off suspends 16-bit regions.
    """

    with_torch_autocast: Any = None
    without_torch_autocast: Any = None


NO_OVERRIDES = Overrides()


class Region(NamedTuple):
    """One entry into a ``mixprec.autocast`` object."""

    outer: "Region | None"
    layers: Overrides  # what converted layers follow
    takes_products: bool  # whether functions such as `matmul` run on our kernels
    # What leaving it must undo.
    torch_autocast: AbstractContextManager[None] | None
    functions_outside: Overrides
    pushed_mode: bool


class ThreadState(NamedTuple):
    """What this thread's ``with`` blocks have set."""

    region: Region | None = None  # the innermost
    # What functional calls follow. Only the regions' function mode reads it.
    functions: Overrides = NO_OVERRIDES
    # Whether forward products must avoid the block-integer route.
    exact: bool = False
    # What `exact` was outside each open `mixprec.exact` block.
    exact_outside: tuple[bool, ...] = ()
    # Whether this thread keeps stock's float32 kernels, though the process replaces them.
    float32_suspended: bool = False
    # The log of a running `report`.
    observer: Any = None

    @property
    def exact_in_backward(self) -> bool:
        """A recomputation takes ``exact`` from its forward pass, but open blocks count too."""
        return self.exact or bool(self.exact_outside)


def _exact_by_environment() -> bool:
    value = os.environ.get("MIXPREC_EXACT", "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ValueError(f"MIXPREC_EXACT must be 0 or 1, got {value!r}")
    return value in ("1", "true")


class _Process:
    def __init__(self) -> None:
        self.state = ProcessState(_exact_by_environment(), {})


class _Thread(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState(exact=process.state.exact)


process = _Process()
thread = _Thread()


def update_thread(**fields: Any) -> None:
    """Sets these fields and keeps the others, since blocks of different kinds need not nest."""
    state = thread.state  # Dynamo cannot be relied on to trace `_replace`.
    values = [fields[x] if x in fields else getattr(state, x) for x in ThreadState._fields]
    thread.state = ThreadState(*values)


def describe_call(precision: str, note: str) -> None:
    """Tells a running ``report`` how a kernel computed, which a float32 result does not show."""
    if (observer := thread.state.observer) is not None:
        observer.description = precision, note
