"""Finds the model that is running, on the Python stack.

Hooks cannot: none fires for a direct ``model.forward(x)``, and a layer does not know its parent.
"""

import dis
import functools
import sys
from types import FrameType
from typing import NamedTuple

from torch.nn import Module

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
    return next(reversed(_forward_passes()), None)


def _forward_passes() -> list[ForwardPass]:
    passes = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_call = frame.f_code.co_name in _CALL_METHODS
        if is_call and isinstance(model := frame.f_locals.get("self"), Module):
            passes.append(ForwardPass(model, frame))
        frame = frame.f_back
    return passes


@functools.cache
def _check() -> None:
    probe = Module()
    probe.forward = _forward_passes
    seen = [call for call in probe._call_impl() if call.model is probe]
    if len(seen) != 1 or seen[0].has_raised():
        raise unsupported("IPEX's int8 scales", "a module's call cannot be found on the stack")
