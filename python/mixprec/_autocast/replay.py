"""Runs the Python code of a backward pass in the regions of its forward pass.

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
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.overrides import _pop_mode, _push_mode

from mixprec import _ops
from mixprec._autocast.calls import FunctionalCalls, calls_in_force, is_watching
from mixprec._autocast.regions import NO_OVERRIDES, Overrides, Region, regions
from mixprec._ops import thread_state
from mixprec._torch.dynamo import constant_when_compiled, never_compiled_alone

# The innermost region, what functional calls follow, and the `exact` flag.
_State = tuple[Region | None, Overrides, bool]

# Their functions are handed their precision, and may compile code in the backward pass.
_EXEMPT_MODULES = ("mixprec.", "torch._")
# But these call a user's backward: that of a custom operator, or of a function under torch.func.
_WRAPPING_MODULES = ("torch._library.", "torch._functorch.autograd_function")


def _current() -> _State:
    region = regions.innermost
    return region, NO_OVERRIDES if region is None else calls_in_force(), thread_state.exact


def _adopt(state: _State, watching: bool) -> None:
    regions.innermost, regions.calls, thread_state.exact = state
    if watching and not is_watching():
        _push_mode(FunctionalCalls())
    elif is_watching() and not watching:
        _pop_mode()


def _switch_to(state: _State, watching: bool) -> None:
    region, calls, _ = state
    # A region does not see into a custom operator, whose backward may still mix dtypes.
    in_region = calls != NO_OVERRIDES or (region is not None and region.takes_products)
    _adopt(state, watching or in_region)


def _way_back() -> tuple[_State, bool]:
    return (regions.innermost, regions.calls, thread_state.exact), is_watching()


@never_compiled_alone
def _call_in(state: _State, function: Callable[..., Any], *arguments: Any) -> Any:
    if state == _current():
        return function(*arguments)
    if is_compiling():  # By compiled autograd, which must not trace the switch.
        return torch.compiler.disable(_switch_and_call)(state, function, *arguments)
    return _switch_and_call(state, function, *arguments)


def _switch_and_call(state: _State, function: Callable[..., Any], *arguments: Any) -> Any:
    outside, watching = _way_back()
    try:
        _switch_to(state, watching)
        result = function(*arguments)
        _adopt(outside, watching)
    except BaseException:  # Unlike `finally`, this also covers an interrupt on the way back.
        _adopt(outside, watching)
        raise
    return result


class Snapshot:
    """This thread's regions and ``exact`` flag, as a context to enter for each recompute."""

    def __init__(self) -> None:
        self._state = _current()
        self._outside: list[tuple[_State, bool]] = []

    def __enter__(self) -> None:
        self._outside.append(_way_back())
        _switch_to(self._state, is_watching())

    def __exit__(self, *exception: object) -> None:
        _adopt(*self._outside.pop())


class _ReplayingFunction:
    """Stands in for a custom function's class on the node of one call."""

    def __init__(self, function: Any) -> None:
        self._mp_function = function
        name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
        setattr(self, name, functools.partial(_call_in, _current(), getattr(function, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mp_function, name)


_stock_node_init, _stock_hooks_init = BackwardCFunction.__init__, saved_tensors_hooks.__init__


@never_compiled_alone
def _node_init(node: Any) -> None:
    module = node._forward_cls.__module__
    if module.startswith(_EXEMPT_MODULES) and not module.startswith(_WRAPPING_MODULES):
        type(node).__init__ = _stock_node_init  # Its later calls then cost nothing.
    else:
        node._forward_cls = _ReplayingFunction(node._forward_cls)


@never_compiled_alone
def _hooks_init(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    if not isinstance(unpack_hook, torch.fx.GraphModule):  # torch.compile inlines those.
        unpack_hook = functools.partial(_call_in, _current(), unpack_hook)
    _stock_hooks_init(hooks, pack_hook, unpack_hook)


@constant_when_compiled
def replay_in_backward() -> None:
    """Wraps torch's two constructors for good. Regions, converted layers and `exact` call it."""
    if BackwardCFunction.__init__ is not _node_init:
        saved_tensors_hooks.__init__ = _hooks_init  # type: ignore[assignment]
        BackwardCFunction.__init__ = _node_init  # type: ignore[assignment]


class exact(_ops.exact):
    """Rules out the block-integer route in this thread, and in the backward pass of its calls."""

    def __enter__(self) -> None:
        replay_in_backward()
        super().__enter__()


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
        seen.append(thread_state.exact)
        return x.sin()

    def try_both() -> None:
        for reentrant in (True, False):
            x, thread_state.exact = torch.ones((), device="cpu", requires_grad=True), True
            y = checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=False)
            thread_state.exact = False
            y.backward()

    # A new thread has none of the caller's modes and hooks.
    thread = threading.Thread(target=try_both)
    thread.start()
    thread.join()
    return all(seen)  # Programs replace `checkpoint`, also with one that recomputes nothing.
