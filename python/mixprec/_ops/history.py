"""A layer's amax history: all the state of delayed scaling.

It has a row each for input, weight and gradient. Column 0 is the maximum pending in this step,
and the rest are past steps, newest first.
"""

import torch
from torch import Tensor

from mixprec import _C


def new_history(length: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(3, 1 + length, dtype=torch.float32, device="cpu")


def roll_history(history: Tensor) -> None:
    """Ends a step. A row with nothing pending stays as it is."""
    _C.roll_history(history)


def observe(history: Tensor, input: Tensor, weight: Tensor) -> None:
    """Notes the amax of both operands without multiplying them."""
    if input.numel() > 0:
        for row, values in enumerate((input, weight)):
            _C.note_amax(history, row, values.detach().contiguous(), torch.get_num_threads())
