"""Making prepared changes so that Ctrl-C cannot leave half of them behind."""

from collections import deque
from collections.abc import Callable
from operator import methodcaller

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
