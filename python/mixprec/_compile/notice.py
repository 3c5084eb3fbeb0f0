"""Says what a call is waiting for, once its capture has taken a few seconds."""

import logging
import threading

import torch

from mixprec._torch.dynamo import constant_when_compiled

SECONDS = 3.0


class _Thread(threading.local):
    timer: threading.Timer | None = None


_current = _Thread()


@constant_when_compiled
def begin(name: str) -> None:
    """Dynamo calls it while it captures, and leaves it out of the graph."""
    if _current.timer is None and torch.compiler.is_compiling():
        message = (
            f"mixprec is capturing a graph of {name}. Later calls of this kind reuse it, "
            "whatever their sizes."
        )
        _current.timer = threading.Timer(SECONDS, logging.getLogger("mixprec").warning, [message])
        _current.timer.daemon = True
        _current.timer.start()


def end() -> None:
    timer, _current.timer = _current.timer, None
    if timer is not None:
        timer.cancel()
        if timer.is_alive():
            timer.join()
