"""Changing the toggles, and the overrides that they need."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from mixprec._accelerate.switch import replace_float32_kernels
from mixprec._core.commits import afterwards, finish
from mixprec._core.state import Replacement
from mixprec.compat.ipex._toggles import bf16, int8
from mixprec.compat.ipex._toggles.passes import end_run, forget_run
from mixprec.compat.ipex._toggles.state import Toggles, stored

_lock = threading.RLock()
_while_int8 = contextlib.ExitStack()


def _runs_int8(toggles: Toggles) -> bool:
    return toggles.int8 and toggles.uses_our_kernels


def _disable_fused_paths() -> None:
    """Fused attention layers and compiled graphs multiply without calling ``linear``."""
    mha = torch.backends.mha
    _while_int8.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    if "torch._dynamo" in sys.modules:
        _while_int8.enter_context(torch.compiler.set_stance("force_eager"))


def _replacement(toggles: Toggles) -> Replacement | None:
    if not (toggles.bf16 or toggles.int8):
        return None
    kernels = bf16.KERNELS if toggles.bf16 and toggles.uses_our_kernels else {}
    if _runs_int8(toggles):
        kernels = int8.KERNELS if toggles.calibrating else kernels | int8.KERNELS
    return Replacement(f"the {'int8' if toggles.int8 else 'bf16'} toggle", kernels)


def _switch(old: Toggles, new: Toggles) -> None:
    replace_float32_kernels(_replacement(new))
    if not _runs_int8(new):
        _while_int8.close()
    elif not _runs_int8(old):
        _disable_fused_paths()
    stored.toggles = new
    if new.table is not old.table or new.calibrating != old.calibrating:
        forget_run()


def change(**fields: Any) -> None:
    """Set fields of ``Toggles``, for every thread."""
    with _lock:
        finish(functools.partial(_switch, stored.toggles, stored.toggles._replace(**fields)))


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """The fields return to their old values afterwards, and unused scales are an error."""
    before = {name: getattr(stored.toggles, name) for name in fields}

    def restore() -> None:
        change(**before)
        if fields.get("int8"):
            forget_run()

    with afterwards(restore):
        change(**fields)
        yield
        if fields.get("int8"):
            end_run()
