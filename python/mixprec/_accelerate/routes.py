"""What the replacement kernels share: which dtypes they take, and how they decline a call."""

from collections.abc import Callable
from typing import Any

import torch

# Takes an operator's arguments. It returns None to leave the call to the stock kernel, which is
# how unusual and invalid calls keep stock's results and errors.
Route = Callable[..., Any]

accelerated: set[torch.dtype] = set()
