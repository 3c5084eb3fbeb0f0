"""Asking about the backward pass, and reaching the Python code that it runs."""

from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()


def in_backward() -> bool:
    """Whether this thread is in a backward pass, which includes recomputing activations."""
    return _tracker.is_bw
