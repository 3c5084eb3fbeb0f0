"""Who decides how a call multiplies: a region, ``convert``, or the process."""

from typing import NamedTuple, overload

import torch
from torch import float32, is_autocast_enabled

from mixprec._core.numerics import Numerics
from mixprec._core.state import Replacement, ThreadState, process, thread
from mixprec._torch.autograd import in_backward


class Setting(NamedTuple):
    """What ``convert`` gave a layer, or what a region asks for. No numerics means stock maths."""

    numerics: Numerics | None
    calibrating: bool = False
    # Operators to run in that precision, and operators to keep out of it.
    allowed: frozenset[str] = frozenset()
    denied: frozenset[str] = frozenset()


STOCK = Setting(None)


@overload
def resolve(*, layer: Setting | None = None, operators: tuple[str, ...] = ()) -> Setting: ...
@overload
def resolve(*, kernel: torch.dtype) -> Replacement | None: ...
def resolve(
    *,
    layer: Setting | None = None,
    operators: tuple[str, ...] = (),
    kernel: torch.dtype | None = None,
) -> Setting | Replacement | None:
    """What is in force for a call, which may ask at three levels on its way down.

    A converted layer gives its own setting, and the operators that the stock layer calls. A torch
    function gives nothing. A stock kernel gives its operands' dtype. The first of these decides:

    1. The innermost region. Turning ``torch.autocast`` off suspends the 16-bit ones.
    2. The layer's own setting.
    3. ``torch.autocast``, which casts the operands of the calls that are left to stock.
    4. The process's replacement for stock's kernels in the dtype that reaches them.

    Quantized layers do not ask.
    """
    state = thread.state
    if kernel is not None:
        replacement = process.state.replacements.get(kernel)
        if replacement is not None and kernel is float32 and _insists_on_float32(state):
            return None
        return replacement
    if layer is None:
        overrides, layer = state.functions, STOCK
    elif state.region is None:
        return layer
    else:
        overrides = state.region.layers
    if is_autocast_enabled("cpu"):
        setting = overrides.with_torch_autocast
    else:
        setting = overrides.without_torch_autocast
    if setting is None:
        return layer
    for name in operators:
        if name in setting.denied:
            return STOCK  # The region then treats the stock layer's calls as any others.
    return setting


def _insists_on_float32(state: ThreadState) -> bool:
    """An autocast block of ours or of torch's, on or off, has chosen what stays in float32."""
    if state.float32_suspended or state.region is not None:
        return True
    torch.autocast_increment_nesting()
    # Activation checkpointing opens blocks of its own around each recomputation.
    return torch.autocast_decrement_nesting() > 0 and not in_backward()
