"""The stack of autocast regions that a thread is inside."""

import threading
from contextlib import AbstractContextManager
from typing import NamedTuple

from .._ops import Numerics


class Setting(NamedTuple):
    """How a layer multiplies. No numerics means stock maths."""

    numerics: Numerics | None
    calibrating: bool = False


class Overrides(NamedTuple):
    """What the open regions ask for. None leaves a layer to its own setting.

    There are two answers because turning ``torch.autocast`` off suspends 16-bit regions.
    """

    with_torch_autocast: Setting | None = None
    without_torch_autocast: Setting | None = None

    def under(self, setting: Setting, suspendable: bool) -> "Overrides":
        """The overrides inside one more region."""
        return Overrides(setting, self.without_torch_autocast if suspendable else setting)


NO_OVERRIDES = Overrides()


class Region(NamedTuple):
    """One entry into an ``autocast`` object."""

    outer: "Region | None"
    setting: Setting
    suspendable: bool
    overrides: Overrides
    torch_autocast: AbstractContextManager[None] | None
    # Where the region was entered, for activation checkpointing.
    graph_task: int
    checkpoint: object


class _ThreadRegions(threading.local):
    def __init__(self) -> None:
        self.innermost: Region | None = None


regions = _ThreadRegions()


def overrides_of(region: Region | None) -> Overrides:
    return NO_OVERRIDES if region is None else region.overrides
