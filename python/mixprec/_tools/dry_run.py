"""Running a model without leaving a trace in it."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn.utils import parametrize

from mixprec._core.commits import afterwards
from mixprec._core.rollback import restorer
from mixprec._torch.fsdp import sharding_mixin
from mixprec.nn import _history

# Runs that overlapped would each restore what the other had changed, such as the compiler's stance.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def dry_run(model: nn.Module, eager: bool = True) -> Iterator[None]:
    """Inside, calls run without gradients, on copies of what a forward may change."""
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("model has lazy layers that a run would initialise; call it once first")
    stack = contextlib.ExitStack()
    with afterwards(stack.close):
        stack.enter_context(_one_at_a_time)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(parametrize.cached())
        # Even if nothing was compiled so far: `torch.cond`, for one, compiles when it is called.
        if eager:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(afterwards(restorer(vars(module))))
            if isinstance(module, sharding_mixin()):  # A pass may leave its parameters gathered.
                stack.callback(module.reshard)
            _swap_in_copies(module, stack)
        yield


def _swap_in_copies(module: nn.Module, stack: contextlib.ExitStack) -> None:
    # Writing old values back instead would move version counters and break a pending backward.
    def swap_in(slots: Any, name: str) -> None:
        if (original := slots[name]) is not None:
            stack.callback(slots.__setitem__, name, original)
            slots[name] = original.clone()

    for name, _ in list(module._buffers.items()):
        swap_in(module._buffers, name)
    for name in _history.held_by(module):
        swap_in(vars(module), _history.attribute_for(name))
    renormalises = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm
    if renormalises and "weight" in module._parameters:
        swap_in(module._parameters, "weight")
