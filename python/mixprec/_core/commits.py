"""Making prepared changes so that Ctrl-C cannot leave half of them behind."""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

Action = Callable[[], object]

_call = methodcaller("__call__")


def commit(*actions: Action) -> None:
    """Runs built-in functions, or partials of them. Python handles no signal between those."""
    deque(map(_call, actions), maxlen=0)


def finish(action: Action) -> None:
    """Runs an action that is safe to repeat. An interrupt is raised once it has run to its end."""
    try:
        action()
    except BaseException:
        action()
        raise


@contextlib.contextmanager
def afterwards(action: Action) -> Iterator[None]:
    """``finally``, with an ``action`` that is repeated if it is cut short itself."""
    try:
        yield
        action()
    except BaseException:
        action()
        raise


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """For what cannot be repeated or undone. A second Ctrl-C takes effect at once."""
    handler: Any = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[Any] = []

    def postpone(*arguments: Any) -> None:
        pending.append(arguments)
        signal.signal(signal.SIGINT, handler)

    def resume() -> None:
        if signal.getsignal(signal.SIGINT) is postpone:
            signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())

    with afterwards(resume):
        signal.signal(signal.SIGINT, postpone)
        yield
