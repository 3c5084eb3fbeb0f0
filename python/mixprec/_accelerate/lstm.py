"""The fused LSTM, which is fastest in stock's float32 kernel."""

from typing import Any

import torch
from torch import Tensor


def lstm_layer_under_autocast(*arguments: Any) -> tuple[Tensor, ...]:
    """Autocast asks oneDNN for a 16-bit LSTM even on CPUs where it has none, which raises.

    This runs above autograd, so the backward pass is float32's too.
    """
    dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        rounded = [x.to(dtype).float() if isinstance(x, Tensor) else x for x in arguments]
        *states, workspace = torch.ops.aten.mkldnn_rnn_layer.default(*rounded)
    return *(state.to(dtype) for state in states), workspace
