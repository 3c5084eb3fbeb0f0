"""Giving every rank the state of rank 0."""

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from mixprec._tools.executor.errors import ExecutorError
from mixprec._tools.executor.ranks import Ranks
from mixprec._tools.executor.snapshot import set_buffer


def compare(facts: list[dict[str, Any]]) -> None:
    for rank, other in enumerate(facts):
        if not isinstance(other, dict) or other.keys() != facts[0].keys():
            raise ExecutorError(
                "the ranks are at different places: each must create the same executors and "
                "loaders, and make the same calls"
            )
        for name, value in other.items():
            if value != facts[0][name]:
                raise ExecutorError(
                    f"every rank needs the same {name}, but rank 0 has {facts[0][name]} and "
                    f"rank {rank} has {value}"
                )


def copy_from_first(ranks: Ranks, model: Module, optimizer: Optimizer | None, scaler: Any) -> None:
    holders = [holder for holder in (model, optimizer, scaler) if holder is not None]
    known = set(model.parameters())
    groups = [] if optimizer is None else optimizer.param_groups
    outside = [p.detach() for group in groups for p in group["params"] if p not in known]
    # A checkpoint lacks these, and they may be random.
    unsaved = {
        (path, name): module._buffers.get(name)
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
        if name in module._buffers
    }
    state = None
    if ranks.own == 0:
        state = [holder.state_dict() for holder in holders], outside, unsaved, torch.get_rng_state()
    saved, values, buffers, generator = ranks.broadcast(state)
    error = None
    if ranks.own != 0:
        try:
            for holder, own_state in zip(holders, saved, strict=True):
                holder.load_state_dict(own_state)
            for parameter, value in zip(outside, values, strict=True):
                parameter.copy_(value)
            for (path, name), buffer in buffers.items():
                # A cache of another size goes with attributes that are not copied.
                if buffer is not None and getattr(unsaved[path, name], "shape", 0) == buffer.shape:
                    set_buffer(model.get_submodule(path), name, buffer)
            torch.set_rng_state(generator)
        except Exception as failure:
            error = failure
    ranks.gather(None, error)
