"""The private ATen operators whose kernels we replace, and taking a replacement out again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._torch.lookup import private, private_or, unsupported

_FEATURE = "accelerate"

# `convolution`, traced modules and the out forms all lead to this one.
CONVOLUTION = "_convolution"
# addmm and then ReLU or GELU, which the fused Transformer layer calls.
ADDMM_ACTIVATION = "_addmm_activation"
# What `F.grouped_mm` calls.
GROUPED_MM = "_grouped_mm"
# What `scaled_dot_product_attention` calls when it need not store the scores.
FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
FUSED_ATTENTION_BACKWARD = f"{FUSED_ATTENTION}_backward"
# The fast paths of MultiheadAttention and TransformerEncoderLayer, which do not call `linear`.
FUSED_LAYERS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")

# Takes a library's kernels out at once. Without it, they go when the library is collected.
unregister: Callable[[torch.library.Library], object] = private_or(
    "torch.library:Library._destroy", lambda library: None
)

_conv_backend = private("torch._C:_select_conv_backend", _FEATURE)
_conv_memory_format = private("torch._C:_conv_determine_backend_memory_format", _FEATURE)


def current_kernel(operator: str, key: str) -> Any:
    """The kernel that an ATen operator has for a dispatch key. It lives while it is held."""
    if not hasattr(torch.ops.aten, operator.partition(".")[0]):
        raise unsupported(_FEATURE, f"it has no operator aten::{operator}")
    return torch.library.get_kernel(f"aten::{operator}", key)


def conv_returns_channels_last(input: Tensor, weight: Tensor, options: Sequence[Any]) -> bool:
    """Of stock's convolution. ``options`` are its arguments from ``stride`` to ``groups``."""
    backend = _conv_backend(input, weight, None, *options)
    return _conv_memory_format(input, weight, backend) != torch.contiguous_format
