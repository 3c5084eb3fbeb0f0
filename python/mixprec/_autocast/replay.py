"""Giving a layer its forward's setting again when activation checkpointing recomputes it.

torch restores its own autocast state for a recompute, but not ours. So a layer that runs inside
a checkpoint logs its setting against autograd's sequence numbers, and the number of the node
whose backward asks for the recompute picks the entry.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.function import BackwardCFunction
from torch.nn import Module

from .._ops import thread_state
from .regions import Overrides, Region, overrides_of, regions

NOT_IN_BACKWARD = -1
MAX_RUNS = 256

_REENTRANT = object()


class Surroundings(NamedTuple):
    """The per-thread state that a layer's call depends on."""

    overrides: Overrides
    exact: bool


@dataclass
class _Run:
    """Consecutive calls in equal surroundings, between two sequence numbers."""

    first: int
    last: int
    surroundings: Surroundings


class _Log:
    def __init__(self) -> None:
        self._runs: deque[_Run] = deque()
        self._forgotten_until = -1

    def add(self, number: int, surroundings: Surroundings) -> None:
        if self._runs and self._runs[-1].surroundings == surroundings:
            self._runs[-1].last = number
            return
        self._runs.append(_Run(number, number, surroundings))
        if len(self._runs) > MAX_RUNS:
            self._forgotten_until = self._runs.popleft().last

    def find(self, node_number: int, reentrant: bool) -> Surroundings:
        """A reentrant checkpoint's node precedes its calls. Otherwise the node follows them."""
        runs = list(self._runs)
        if reentrant and node_number >= self._forgotten_until:
            return next((run for run in runs if run.last > node_number), runs[-1]).surroundings
        earlier = [run for run in runs if run.first <= node_number]
        if not earlier and self._forgotten_until >= 0:
            raise RuntimeError(
                f"a checkpointed layer changed its mixprec setting more than {MAX_RUNS} times "
                "between a forward and its backward; enter mixprec.autocast inside the "
                "checkpointed function instead"
            )
        return (earlier[-1] if earlier else runs[0]).surroundings


class _ThreadLogs(threading.local):
    def __init__(self) -> None:
        self.by_layer: WeakKeyDictionary[Module, _Log] = WeakKeyDictionary()


# Sequence numbers are per thread, so logs are too.
_logs = _ThreadLogs()
# For a backward that runs in another thread than its forward did.
_latest_logs: WeakKeyDictionary[Module, _Log] = WeakKeyDictionary()


def may_involve_checkpoint() -> bool:
    """A cheap test that is false for ordinary calls."""
    return (
        _current_graph_task_id() != NOT_IN_BACKWARD
        or _top_saved_tensors_default_hooks(False) is not None
        or _inside_autograd_function()
    )


def _inside_autograd_function() -> bool:
    # Unlike no_grad, Function.forward turns forward-mode gradients off as well.
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def current_checkpoint() -> object:
    """An identity for the checkpoint whose first pass is running, or None."""
    if _inside_autograd_function():
        return _REENTRANT
    hooks = _top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook"):
        return hooks[0]
    return None


def surroundings_for(layer: Module) -> Surroundings:
    """The surroundings that this call must use. They are logged if it may be recomputed."""
    graph_task = _current_graph_task_id()
    checkpoint = current_checkpoint()
    recomputing = graph_task != NOT_IN_BACKWARD
    replayed = _replay(layer) if recomputing else None
    exact = thread_state.exact if replayed is None else replayed.exact

    def seen_from(region: Region | None) -> Surroundings:
        if replayed is None:
            return Surroundings(overrides_of(region), exact)
        return Surroundings(_stack_on(replayed.overrides, region, graph_task), exact)

    if checkpoint is not None or not recomputing:
        # Regions entered inside the checkpoint will be entered again, so they are left out.
        outside = regions.innermost
        while checkpoint is not None and outside is not None and outside.checkpoint is checkpoint:
            outside = outside.outer
        log = _logs.by_layer.get(layer) or _logs.by_layer.setdefault(layer, _Log())
        log.add(torch.autograd._get_sequence_nr(), seen_from(outside))
        _latest_logs[layer] = log
    return seen_from(regions.innermost)


def _stack_on(base: Overrides, region: Region | None, graph_task: int) -> Overrides:
    """``base`` under the regions entered in this recompute, ignoring those around backward."""
    if region is None or region.graph_task != graph_task:
        return base
    return _stack_on(base, region.outer, graph_task).under(region.setting, region.suspendable)


def _replay(layer: Module) -> Surroundings | None:
    log = _logs.by_layer.get(layer) or _latest_logs.get(layer)
    node = torch._C._current_autograd_node()
    if log is None or node is None:
        return None
    reentrant = isinstance(node, BackwardCFunction) and (
        "Checkpoint" in type(node).__name__ or _top_saved_tensors_default_hooks(False) is None
    )
    return log.find(node._sequence_nr(), reentrant)
