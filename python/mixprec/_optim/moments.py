"""Adam's two moments at 8 bits. In an optimizer's state, codes and tops stand in for each."""

from typing import Any

import torch
from torch import Tensor

from mixprec import _C

KEYS = ("exp_avg", "exp_avg_sq")  # The first is signed.
_CODED_KEYS = [(f"{key}_codes", f"{key}_tops") for key in KEYS]
_BLOCK = 256  # MP_MOMENT_BLOCK
_LEAST_VALUES = 4096  # Smaller tensors would save next to nothing.


def suits_codes(weight: Tensor) -> bool:
    return weight.numel() >= _LEAST_VALUES and weight.is_contiguous()


def codes_in(state: Any) -> list[tuple[Tensor, Tensor]]:
    if not isinstance(state, dict) or _CODED_KEYS[0][0] not in state:
        return []
    return [(state[codes], state[tops]) for codes, tops in _CODED_KEYS]


def encoded(state: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    """A copy of the state with codes. A moment that it lacks starts at zero."""
    blocks = -(-weight.numel() // _BLOCK)
    result = {key: x for key, x in state.items() if key not in KEYS}
    for key, names in zip(KEYS, _CODED_KEYS, strict=True):
        pair = (
            torch.zeros(blocks * _BLOCK, dtype=torch.int8, device="cpu"),
            torch.zeros(blocks, dtype=torch.float32, device="cpu"),
        )
        if (old := state.get(key)) is not None:
            if old.shape != weight.shape:
                raise RuntimeError(
                    f"{key} has shape {list(old.shape)}, but its parameter has {list(weight.shape)}"
                )
            values = torch.nn.functional.pad(old.float().flatten(), (0, -old.numel() % _BLOCK))
            _C.recode_moment(values, pair, key == KEYS[0], True)
        result.update(zip(names, pair, strict=True))
    return result


def decoded(state: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    """The state as torch's optimizers hold it. Encoding it again loses nothing.

    A moment that was assigned under torch's key counts in place of its codes.
    """
    if not (pairs := codes_in(state)):
        return state
    result = {key: x for key, x in state.items() if not any(key in names for names in _CODED_KEYS)}
    for key, pair in zip(KEYS, pairs, strict=True):
        values = torch.empty_like(pair[0], dtype=torch.float32)
        _C.recode_moment(values, pair, key == KEYS[0], False)
        result.setdefault(key, values[: weight.numel()].view(weight.shape))
    return result
