"""Fused operators, which are fastest in stock's float32 kernels, so 16-bit operands are upcast."""

from typing import Any

import torch
from torch import Tensor

from mixprec._core.state import Kernel
from mixprec._torch.dispatcher import FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD

_aten = torch.ops.aten


def _in_float32(operator: str, count: int, *arguments: Any, **options: Any) -> Any:
    """Upcasts the first ``count`` arguments and the mask. None if those differ in dtype."""
    tensors, dtype = arguments[:count], arguments[0].dtype
    if any(tensor.dtype is not dtype for tensor in tensors):
        return None
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype is dtype:
        # Copy each stored value once, rather than once for each broadcast position.
        stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
        options["attn_mask"] = stored.float().expand(mask.shape)
    upcast = [tensor.float() for tensor in tensors]
    return getattr(_aten, operator).default(*upcast, *arguments[count:], **options)


def attention(query: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor] | None:
    result = _in_float32(FUSED_ATTENTION, 3, query, *rest, **options)
    if result is None:
        return None
    output, logsumexp = result
    return output.to(query.dtype), logsumexp


def attention_backward(gradient: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...] | None:
    # The gradient, query, key, value and output are 16-bit. The logsumexp after them is not.
    gradients = _in_float32(FUSED_ATTENTION_BACKWARD, 5, gradient, *rest, **options)
    return None if gradients is None else tuple(x.to(gradient.dtype) for x in gradients)


KERNELS: dict[str, Kernel] = {
    FUSED_ATTENTION: attention,
    FUSED_ATTENTION_BACKWARD: attention_backward,
}


def lstm_layer_under_autocast(*arguments: Any) -> tuple[Tensor, ...]:
    """Autocast asks oneDNN for a 16-bit LSTM even on CPUs where it has none, which raises.

    This runs above autograd, so the backward pass is float32's too.
    """
    dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        rounded = [x.to(dtype).float() if isinstance(x, Tensor) else x for x in arguments]
        *states, workspace = _aten.mkldnn_rnn_layer.default(*rounded)
    return *(state.to(dtype) for state in states), workspace
