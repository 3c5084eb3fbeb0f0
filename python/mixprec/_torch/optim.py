"""How ``torch.optim`` wraps a step, and what it tells a scaler."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from mixprec._torch.lookup import private, unsupported

# The functions that apply a method of Tensor to lists of tensors start with this.
FOREACH_PREFIX = "_foreach_"
add_to_each = private("torch:_foreach_add_", "fused updates")


def with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """The method with the step hooks around it, as an optimizer's constructor would put them."""
    _check_markers()
    hooked = Optimizer.profile_hook_step(step)
    vars(hooked)["hooked"] = True
    return hooked


def without_hooks(step: Any) -> Callable[..., Any]:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def decline_unscaling(optimizer: Any) -> None:
    """A fused optimizer offers to unscale its gradients. After this, the scaler does it."""
    optimizer._step_supports_amp_scaling = False


@functools.cache
def _check_markers() -> None:
    """If torch renamed either marker, hooks would run twice, or gradients would stay scaled."""

    class Probe(torch.optim.SGD):
        def step(self, closure: Any = None) -> Any: ...

    step, optimizer = Probe.step, Probe([torch.zeros(1, device="cpu")], fused=True)
    if Probe.step is step or without_hooks(Probe.step) is not step:
        raise unsupported("master weights", "it does not mark a step that runs the hooks")
    if not vars(optimizer).get("_step_supports_amp_scaling"):
        raise unsupported("master weights", "it does not mark an optimizer that unscales")


def is_scheduler_wrapper(step: object) -> bool:
    """A scheduler puts one on the optimizer, to warn if it is itself stepped first."""
    return hasattr(step, "_wrapped_by_lr_sched")


def renew_scheduler_wrapper(optimizer: Any) -> None:
    """After a change of the optimizer's class. The old wrapper calls the old class's step."""
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        watched: Any = reference()
        watched._opt_called = True
        return type(watched).step(watched, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step
