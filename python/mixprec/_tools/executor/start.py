"""Starting all ranks from the same settings, and from the state of rank 0."""

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from mixprec._tools.executor.errors import ExecutorError
from mixprec._tools.executor.snapshot import set_buffer
from mixprec._tools.ranks import Ranks
from mixprec._torch.modules import non_persistent_buffers


def check_agreement(facts: list[dict[str, Any]]) -> None:
    """``facts`` has a dict from each rank, and they must be equal."""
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


def broadcast_state(ranks: Ranks, model: Module, optimizer: Optimizer | None, scaler: Any) -> None:
    holders = [holder for holder in (model, optimizer, scaler) if holder is not None]
    known = set(model.parameters())
    groups = [] if optimizer is None else optimizer.param_groups
    outside = [p.detach() for group in groups for p in group["params"] if p not in known]
    # A state dict lacks these buffers, and each rank may have drawn its own at random.
    unsaved = {
        (path, name): module._buffers.get(name)
        for path, module in model.named_modules()
        for name in non_persistent_buffers(module)
        if name in module._buffers
    }
    state = None
    if ranks.rank == 0:
        state = [holder.state_dict() for holder in holders], outside, unsaved, torch.get_rng_state()
    saved, values, buffers, generator = ranks.broadcast(state)
    error = None
    if ranks.rank != 0:
        try:
            for holder, own_state in zip(holders, saved, strict=True):
                holder.load_state_dict(own_state)
            for parameter, value in zip(outside, values, strict=True):
                parameter.copy_(value)
            for (path, name), buffer in buffers.items():
                # A cache of another size must stay, since attributes may describe that size.
                if buffer is not None and getattr(unsaved[path, name], "shape", 0) == buffer.shape:
                    set_buffer(model.get_submodule(path), name, buffer)
            torch.set_rng_state(generator)
        except Exception as failure:
            error = failure
    ranks.all_gather(None, error)
