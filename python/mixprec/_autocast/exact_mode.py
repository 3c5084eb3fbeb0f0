"""The ``exact`` context manager and decorator."""

import contextlib

from mixprec._autocast.replay import replay_in_backward
from mixprec._core.state import thread, update_thread


def _leave() -> None:
    outside = thread.state.exact_outside
    update_thread(exact=outside[-1], exact_outside=outside[:-1])


class exact(contextlib.ContextDecorator):
    """Rules out the block-integer route in this thread, and in the backward pass of its calls."""

    def __enter__(self) -> None:
        replay_in_backward()
        state = thread.state
        update_thread(exact=True, exact_outside=(*state.exact_outside, state.exact))

    def __exit__(self, *exception: object) -> None:
        try:
            _leave()
        except BaseException:  # An interrupt came before the state changed.
            _leave()
            raise
