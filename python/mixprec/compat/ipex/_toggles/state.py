"""What the toggles are set to, and which calls follow them."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mixprec._autocast.regions import NOT_IN_BACKWARD, regions
from mixprec._core.commits import afterwards
from mixprec.compat.ipex._toggles.table import ScaleTable


class Toggles(NamedTuple):
    """Independent flags. With both precisions on, bf16 takes the products that int8 leaves."""

    table: ScaleTable
    bf16: bool = False
    int8: bool = False
    calibrating: bool = False
    training: bool = False
    folds_batch_norms: bool = True
    uses_our_kernels: bool = True


class _Process:
    toggles = Toggles(ScaleTable())


class _Thread(threading.local):
    suspended = False


process, _thread = _Process(), _Thread()


def current() -> Toggles:
    """As this thread sees them."""
    toggles = process.toggles
    return toggles._replace(bf16=False, int8=False) if _thread.suspended else toggles


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """No mixed precision in this thread. Other threads keep theirs."""
    with afterwards(functools.partial(setattr, _thread, "suspended", _thread.suspended)):
        _thread.suspended = True
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != NOT_IN_BACKWARD


def are_followed() -> bool:
    """Not inside an autocast block of ours or of torch's, on or off: it has chosen a precision."""
    if _thread.suspended or regions.innermost is not None:
        return False
    torch.autocast_increment_nesting()
    # Activation checkpointing opens blocks of its own around each recompute.
    return torch.autocast_decrement_nesting() == 0 or in_backward()


def remark_on_toggles() -> str | None:
    """For ``report`` on a layer that it has not seen run."""
    toggles = current()
    if not (toggles.bf16 or toggles.int8) or not are_followed():
        return None
    name = "int8" if toggles.int8 else "bf16"
    return f"the {name} toggle is on: give example inputs to see what it does here"
