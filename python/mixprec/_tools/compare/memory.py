"""The memory that a model takes while it runs."""

import gc
import threading
from collections.abc import Callable

from torch.nn import Module

from mixprec._core.system import release_freed_memory, resident_bytes
from mixprec._ops.recycling import pool
from mixprec.nn._frozen.weight import stored_bytes

_PERIOD_SECONDS = 0.001


def let_go() -> None:
    """Of all that is no longer in use, in which the next run could hide."""
    pool.clear()
    gc.collect()
    release_freed_memory()


def memory_of(model: Module, call: Callable[[], object]) -> int:
    """The model's tensors, and the most that a call adds to the resident memory."""
    model.zero_grad()
    let_go()
    before = peak = resident_bytes()
    ended = threading.Event()

    def follow() -> None:
        nonlocal peak
        while not ended.wait(_PERIOD_SECONDS):
            peak = max(peak, resident_bytes())

    follower = threading.Thread(target=follow, daemon=True)
    try:
        follower.start()
        call()
    finally:
        ended.set()
        if follower.is_alive():
            follower.join()
    own = sum(map(stored_bytes, (*model.parameters(), *model.buffers())))
    return own + max(peak, resident_bytes()) - before
