"""Runs the Python code of a backward pass in the thread state of its forward pass.

torch restores its own autocast state when it recomputes activations, but not ours, and has no hook
for other state. Every kind of checkpoint recomputes either in a custom function's ``backward`` or
in the hook that unpacks a saved tensor, so we wrap those two.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from mixprec._autocast.calls import is_intercepting, set_intercepting
from mixprec._core.state import NO_OVERRIDES, ThreadState, thread, update_thread
from mixprec._torch.autograd import backward_code_patch
from mixprec._torch.dynamo import never_compiled_alone


def _capture() -> ThreadState:
    """Functional calls follow no region while its mode is off the stack, as in a custom op."""
    state = thread.state
    if state.region is None or is_intercepting():
        return state
    return state._replace(functions=NO_OVERRIDES)


def _assign(state: ThreadState, intercepting: bool) -> None:
    thread.state = state
    set_intercepting(intercepting)


def _resume(saved: ThreadState) -> None:
    """The ``exact`` blocks and the report that are open around the backward pass stay open."""
    now, region = thread.state, saved.region
    # A region does not see into a custom operator, whose backward may still mix dtypes.
    needs_mode = saved.functions != NO_OVERRIDES or (region is not None and region.takes_products)
    state = saved._replace(exact_outside=now.exact_outside, observer=now.observer)
    _assign(state, needs_mode or is_intercepting())


@never_compiled_alone
def _call_in(saved: ThreadState, function: Callable[..., Any], *arguments: Any) -> Any:
    if saved == _capture():
        return function(*arguments)
    if is_compiling():  # By compiled autograd, which must not trace the switch.
        return torch.compiler.disable(_switch_and_call)(saved, function, *arguments)
    return _switch_and_call(saved, function, *arguments)


def _switch_and_call(saved: ThreadState, function: Callable[..., Any], *arguments: Any) -> Any:
    outside, intercepting = thread.state, is_intercepting()
    try:
        _resume(saved)
        result = function(*arguments)
        _assign(outside, intercepting)
    except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
        _assign(outside, intercepting)
        raise
    return result


def _bind_to_state(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_call_in, _capture(), function)


# Regions, converted layers and `exact` call this, so a process that has none is not patched.
replay_in_backward = backward_code_patch(_bind_to_state)


class Replay:
    """This thread's present state, as a context to enter for each recomputation."""

    def __init__(self) -> None:
        self._saved = _capture()
        self._outside: list[tuple[ThreadState, bool]] = []

    def __enter__(self) -> None:
        self._outside.append((thread.state, is_intercepting()))
        _resume(self._saved)

    def __exit__(self, *exception: object) -> None:
        _assign(*self._outside.pop())


def check_replay() -> None:
    """Raises if this torch's checkpoints would recompute in another precision."""
    # A checkpoint imports Dynamo, which takes seconds, so until then there is nothing to check.
    if is_compiling() or "torch._dynamo" not in sys.modules:
        return
    if torch.is_grad_enabled() and not _checkpoints_replay():
        raise RuntimeError(
            f"mixprec cannot carry a region into the activation checkpoints of torch "
            f"{torch.__version__}, so gradients could be wrong; update mixprec, or use convert"
        )


@functools.cache
def _checkpoints_replay() -> bool:
    from torch.utils.checkpoint import checkpoint

    seen = []

    def block(x: torch.Tensor) -> torch.Tensor:
        seen.append(thread.state.exact)
        return x.sin()

    def try_both() -> None:
        for reentrant in (True, False):
            x = torch.ones((), device="cpu", requires_grad=True)
            update_thread(exact=True)
            y = checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=False)
            update_thread(exact=False)
            y.backward()

    # A new thread has none of the caller's modes and hooks.
    trial = threading.Thread(target=try_both)
    trial.start()
    trial.join()
    return all(seen)  # Programs replace `checkpoint`, also with one that recomputes nothing.
