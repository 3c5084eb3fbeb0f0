"""Finds the model that is running, on the Python stack.

Hooks cannot: none fires for a direct ``model.forward(x)``, and a layer does not know its parent.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch.nn import Identity, Module

from mixprec._torch.lookup import unsupported

# The second is there when forward is no Python method, as in TorchScript.
_CALL_METHODS = ("forward", "_call_impl")


class ForwardPass(NamedTuple):
    """One call of a model. Holding its frame keeps a later call from taking the same address."""

    model: Module
    frame: FrameType

    def has_raised(self) -> bool:
        """For a call that has ended."""
        last = self.frame.f_code.co_code[self.frame.f_lasti]
        return not dis.opname[last].startswith("RETURN")


def outermost_forward_pass() -> ForwardPass | None:
    """That of this thread, if it is in one."""
    _check()
    return next(_forward_passes(), None)


def _forward_passes() -> Iterator[ForwardPass]:
    """The outermost first, and lazily: reading a frame's locals keeps its tensors alive."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _CALL_METHODS:
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        if isinstance(model := frame.f_locals.get("self"), Module):
            yield ForwardPass(model, frame)


@functools.cache
def _check() -> None:
    # An ordinary layer, since the user's global hooks see it. Its own hook runs outside `forward`.
    probe = Identity()
    seen: list[ForwardPass] = []
    probe.register_forward_pre_hook(
        lambda *_: seen.extend(call for call in _forward_passes() if call.model is probe)
    )
    probe(torch.zeros(1))
    if len(seen) != 1 or seen[0].has_raised():
        raise unsupported("IPEX's int8 scales", "a module's call cannot be found on the stack")
