"""Compares a compiled model's gradients with an eager one's."""

import collections
import warnings

import torch


def steps_of(output):
    """How often each kind of node occurs in the graph of a backward pass."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    names = (type(x).__name__.removeprefix("GeneratedBackwardFor") for x in seen)
    return collections.Counter(name.strip("_").split("Backward")[0] for name in names)


def call_whole(model, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the compiled .* cannot be captured")
        warnings.filterwarnings("ignore", "the compiled .* prepares")
        return model(*args, **kwargs)


def gradients(model, loss):
    """Of all parameters, in one vector."""
    model.zero_grad()
    loss.backward()
    found = [p.grad for p in model.parameters()]
    return torch.cat([x.flatten().double() for x in found if x is not None])


def saved_tensors(call):
    """The result of a call, and what it keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return call(), saved
