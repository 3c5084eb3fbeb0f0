"""The arguments of one call of MultiheadAttention: their checks, and the mask they add up to."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixprec._torch.modules import additive_masks


class AttentionCall(NamedTuple):
    """In the order of the stock forward."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_padding_mask: Tensor | None
    need_weights: bool
    attn_mask: Tensor | None
    average_attn_weights: bool
    is_causal: bool

    def is_self_attention(self) -> bool:
        return self.query is self.key and self.key is self.value

    def trusts_causal_hint(self) -> bool:
        """Whether stock would ignore ``attn_mask`` and mask the future itself."""
        return bool(self.is_causal) and self.key_padding_mask is None and not self.need_weights


def sizes(input: Tensor, batch_first: bool) -> tuple[int, int]:
    """The batch size and the sequence length."""
    if input.dim() == 2:
        return 1, input.shape[0]
    return (input.shape[0], input.shape[1]) if batch_first else (input.shape[1], input.shape[0])


def find_fault(layer: torch.nn.MultiheadAttention, call: AttentionCall) -> str | None:
    """What makes the call invalid, or None."""
    inputs = {"query": call.query, "key": call.key, "value": call.value}
    widths = (layer.embed_dim, layer.kdim, layer.vdim)
    for (name, input), width in zip(inputs.items(), widths, strict=True):
        if not isinstance(input, Tensor):
            return f"{name} must be a Tensor"
        if input.is_nested:
            return "nested tensors need batch_first self-attention without masks"
        if input.dim() not in (2, 3) or input.dim() != call.query.dim():
            return "query, key and value must all be 2-D or all be 3-D"
        if input.shape[-1] != width:
            return f"{name} must have {width} features"
    batch, targets = sizes(call.query, layer.batch_first)
    key_batch, sources = sizes(call.key, layer.batch_first)
    if key_batch != batch or call.key.shape[:-1] != call.value.shape[:-1]:
        return "key and value must have one length, and the query's batch size"
    if (layer.bias_k is None) != (layer.bias_v is None):
        return "bias_k and bias_v must both be set, or neither"
    padding_shape = (batch, sources) if call.query.dim() == 3 else (sources,)
    if call.key_padding_mask is not None and call.key_padding_mask.shape != padding_shape:
        return "key_padding_mask must have one entry for each key"
    if call.attn_mask is None:
        return "is_causal is a hint about attn_mask, which is missing" if call.is_causal else None
    mask_shape = (targets, sources)
    if call.attn_mask.dim() != 2:
        mask_shape = (batch * layer.num_heads, *mask_shape)  # type: ignore[assignment]
    if call.attn_mask.shape != mask_shape and not call.trusts_causal_hint():
        return "attn_mask must be [queries, keys] or [batch * heads, queries, keys]"
    return None


def combined_mask(call: AttentionCall, batch: int, heads: int, keys: int) -> Tensor | None:
    """Both masks as one float32 term of the scores [batch, heads, queries, keys].

    Keys that the layer appended are left unmasked. A trusted causal hint is left to the caller.
    """
    padding, mask = additive_masks(call.key_padding_mask, call.attn_mask)
    if call.trusts_causal_hint():
        return None
    if mask is not None:
        mask = mask.float().unflatten(0, (batch, heads)) if mask.dim() == 3 else mask.float()
    if padding is not None:
        padding = padding.float().reshape(batch, 1, 1, padding.shape[-1])
        mask = padding if mask is None else mask + padding
    if mask is None or mask.shape[-1] == keys:
        return mask
    return F.pad(mask, (0, keys - mask.shape[-1]))
