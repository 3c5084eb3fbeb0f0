"""What the replacement kernels share: which dtypes they take, and how they decline a call."""

import threading
from collections.abc import Callable
from typing import Any

import torch

# Takes an operator's arguments. It returns None to leave the call to the stock kernel, which is
# how unusual and invalid calls keep stock's results and errors.
Route = Callable[..., Any]

accelerated: set[torch.dtype] = set()

# By operator, for float32 operands.
float32_routes: dict[str, Route] = {}


class _LastCall(threading.local):
    # For `report`: the precision and a note, which a float32 result does not tell.
    description: tuple[str, str] | None = None


last_call = _LastCall()
