"""IPEX works on copies of the model and the optimizer."""

import copy
from typing import Any

import torch


def copy_together(model: torch.nn.Module, optimizer: Any) -> tuple[Any, Any]:
    """A copy of the model, and a copy of the optimizer (or None) that trains it."""
    inside = set(map(id, model.parameters()))
    groups = [] if optimizer is None else optimizer.param_groups
    # A copy of a parameter that only the optimizer holds would never get a gradient.
    memo = {id(p): p for group in groups for p in group["params"] if id(p) not in inside}
    new_model, new_optimizer = copy.deepcopy((model, optimizer), memo)
    # torch copies only the groups and the state, and LBFGS for one needs more. A scheduler's
    # wrapper of `step` stays with the original.
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if name != "step" and name not in vars(new_optimizer):
            setattr(new_optimizer, name, copy.deepcopy(value, memo))
    return new_model, new_optimizer
