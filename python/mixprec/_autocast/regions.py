"""The stack of autocast regions that a thread is inside."""

import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, get_autocast_dtype, is_autocast_enabled

from mixprec._accelerate.advice import warn_if_slow
from mixprec._core.numerics import Numerics

NOT_IN_BACKWARD = -1


class Setting(NamedTuple):
    """How a layer multiplies. No numerics means stock maths."""

    numerics: Numerics | None
    calibrating: bool = False
    # Operators to run in that precision, and operators to keep out of it.
    allowed: frozenset[str] = frozenset()
    denied: frozenset[str] = frozenset()


class Overrides(NamedTuple):
    """What the open regions ask for. None leaves a layer to its own setting.

    There are two answers because turning ``torch.autocast`` off suspends 16-bit regions.
    """

    with_torch_autocast: Setting | None = None
    without_torch_autocast: Setting | None = None

    def current(self) -> Setting | None:
        if is_autocast_enabled("cpu"):
            return self.with_torch_autocast
        return self.without_torch_autocast

    def under(self, setting: Setting, suspendable: bool) -> "Overrides":
        """The overrides inside one more region."""
        return Overrides(setting, self.without_torch_autocast if suspendable else setting)


NO_OVERRIDES = Overrides()


class Region(NamedTuple):
    """One entry into an ``autocast`` object."""

    outer: "Region | None"
    overrides: Overrides
    takes_products: bool  # of stock's functions
    torch_autocast: AbstractContextManager[None] | None
    # What to put back, and the function mode if this entry pushed it.
    calls_outside: Overrides
    mode: Any


class _ThreadRegions(threading.local):
    def __init__(self) -> None:
        self.innermost: Region | None = None
        # For functional calls. It counts only while the function mode is on torch's stack.
        self.calls = NO_OVERRIDES
        # Set while `report` lists operators.
        self.observer: Any = None


regions = _ThreadRegions()


def overrides_of(region: Region | None) -> Overrides:
    return NO_OVERRIDES if region is None else region.overrides


def output_dtype(input: Tensor) -> torch.dtype:
    """What a stock layer would return. If that is 16-bit, stock's products may get it next."""
    autocasts = is_autocast_enabled("cpu") and input.is_cpu
    dtype = get_autocast_dtype("cpu") if autocasts else input.dtype
    if dtype is not float32:
        region = regions.innermost
        if region is None or not region.takes_products:
            warn_if_slow(dtype)
    return dtype
