"""Changing the toggles, and the overrides that they need."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from mixprec._accelerate.switch import route_float32
from mixprec._core.commits import afterwards, finish
from mixprec.compat.ipex._toggles import bf16, int8
from mixprec.compat.ipex._toggles.passes import end_run, forget_run
from mixprec.compat.ipex._toggles.state import Toggles, process

_lock = threading.RLock()
_while_int8 = contextlib.ExitStack()


def _runs_int8(toggles: Toggles) -> bool:
    return toggles.int8 and toggles.uses_our_kernels


def _close_bypasses() -> None:
    """Fused attention layers and compiled graphs multiply without calling ``linear``."""
    mha = torch.backends.mha
    _while_int8.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    if "torch._dynamo" in sys.modules:
        _while_int8.enter_context(torch.compiler.set_stance("force_eager"))


def _switch(old: Toggles, new: Toggles) -> None:
    routes = bf16.ROUTES if new.bf16 and new.uses_our_kernels else {}
    if _runs_int8(new):
        routes = int8.ROUTES if new.calibrating else routes | int8.ROUTES
    route_float32(routes)
    if not _runs_int8(new):
        _while_int8.close()
    elif not _runs_int8(old):
        _close_bypasses()
    process.toggles = new
    if new.table is not old.table or new.calibrating != old.calibrating:
        forget_run()


def change(**fields: Any) -> None:
    """Set fields of ``Toggles``, for every thread."""
    with _lock:
        finish(functools.partial(_switch, process.toggles, process.toggles._replace(**fields)))


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """The fields return to their old values afterwards, and unused scales are an error."""
    before = {name: getattr(process.toggles, name) for name in fields}

    def restore() -> None:
        change(**before)
        if fields.get("int8"):
            forget_run()

    with afterwards(restore):
        change(**fields)
        yield
        if fields.get("int8"):
            end_run()
