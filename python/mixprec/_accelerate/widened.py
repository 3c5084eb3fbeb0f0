"""Fused operators, which are fastest in stock's float32 kernels."""

from typing import Any

import torch
from torch import Tensor

from mixprec._core.state import Kernel

_aten = torch.ops.aten


def _widened_options(options: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    mask = options.get("attn_mask")
    if mask is None or mask.dtype is not dtype:
        return options
    # Broadcast dimensions are widened once.
    stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return options | {"attn_mask": stored.float().expand(mask.shape)}


def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    dtype = query.dtype
    if key.dtype is not dtype or value.dtype is not dtype:
        return None
    output, logsumexp = _aten._scaled_dot_product_flash_attention_for_cpu.default(
        query.float(), key.float(), value.float(), *rest, **_widened_options(options, dtype)
    )
    return output.to(dtype), logsumexp


def attention_backward(*arguments: Any, **options: Any) -> Any:
    tensors, dtype = arguments[:5], arguments[0].dtype
    if any(tensor.dtype is not dtype for tensor in tensors):
        return None
    gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *(tensor.float() for tensor in tensors), *arguments[5:], **_widened_options(options, dtype)
    )
    return tuple(gradient.to(dtype) for gradient in gradients)


KERNELS: dict[str, Kernel] = {
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
}


def lstm_layer_under_autocast(*arguments: Any) -> Any:
    """Autocast asks oneDNN for a 16-bit LSTM even on CPUs where it has none, which raises.

    This runs above autograd, so the backward pass is float32's too.
    """
    dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        rounded = [tensor.to(dtype).float() for tensor in arguments[:7]]
        *states, workspace = _aten.mkldnn_rnn_layer.default(*rounded, *arguments[7:])
    return *(state.to(dtype) for state in states), workspace
