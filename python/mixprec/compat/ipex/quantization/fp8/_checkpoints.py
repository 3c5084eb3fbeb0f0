"""Reading IPEX's checkpoints, where each fp8 layer has a nested ``torch.save`` in a BytesIO."""

import contextlib
import io
import threading
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_safe_globals, safe_globals
from torch.types import FileLike

from mixprec._core.commits import afterwards
from mixprec._core.recipes import MAX_HISTORY_LENGTH
from mixprec.nn import _history

_EXTRA_STATE = "_extra_state"
# torch has one list of allowed classes for all threads.
_allowing = threading.RLock()


def load_checkpoint(file: FileLike) -> Any:
    """``torch.load`` with ``weights_only=True`` that also accepts IPEX's ``io.BytesIO`` entries."""
    stack = contextlib.ExitStack()
    with _allowing, afterwards(stack.close):
        # Leaving safe_globals would also withdraw a permission that the user gave.
        if io.BytesIO not in get_safe_globals():
            stack.enter_context(safe_globals([io.BytesIO]))
        return torch.load(file, map_location="cpu", weights_only=True)


def translate_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    """Replace IPEX's entry for one layer, if there is one, by an amax history."""
    key = prefix + _EXTRA_STATE
    if key not in state_dict:
        return
    try:
        state = _unpack(state_dict.pop(key))
        if state is not None:
            state_dict[prefix + _history.key_for(_history.NAME)] = _to_history(state)
    except ValueError as fault:
        raise ValueError(f'cannot load "{key}": {fault}') from fault


def _unpack(entry: object) -> Any:
    if not isinstance(entry, io.BytesIO):
        raise ValueError(f"expected IPEX's io.BytesIO, got {type(entry).__name__}")
    try:
        return torch.load(io.BytesIO(entry.getvalue()), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Damaged bytes raise errors of many kinds.
        raise ValueError("it is damaged, or holds more than tensors and plain data") from error


def _to_history(state: object) -> Tensor:
    """IPEX's saved scales lag its histories by a step, so only the histories are read."""
    forward, backward = _table(state, "amax_history_fwd", 3), _table(state, "amax_history_bwd", 2)
    history = _history.resized(None, max(len(forward), len(backward)))
    for row, column in enumerate((forward[:, 0], forward[:, 1], backward[:, 0])):
        # IPEX has the newest step first, and then the others from oldest to newest.
        steps = column.roll(-1).flip(0)
        # It also records non-finite maxima, which must not set a scale.
        history[row, 1 : 1 + len(steps)] = steps.nan_to_num(nan=0.0, posinf=0.0)
    return history


def _table(state: object, name: str, columns: int) -> Tensor:
    table = state.get(name) if isinstance(state, dict) else None
    if not isinstance(table, Tensor) or table.dtype != torch.float32:
        raise ValueError(f"expected a dict with the float32 tensor '{name}'")
    if table.is_meta or table.layout != torch.strided:
        raise ValueError(f"'{name}' must be a dense tensor that holds data")
    if table.shape[1:] != (columns,) or not 1 <= len(table) <= MAX_HISTORY_LENGTH:
        raise ValueError(f"'{name}' must have shape [length, {columns}], got {list(table.shape)}")
    return table.detach()
