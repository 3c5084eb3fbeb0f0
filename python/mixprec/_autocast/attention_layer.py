"""``F.multi_head_attention_forward`` as the calls that it makes, for a region to intercept.

torch hands a function mode that call as a whole, and torch.compile does not trace into it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_Maybe = Tensor | None


def _fits(tensor: _Maybe, *shapes: tuple[int, ...]) -> bool:
    if tensor is None:
        return True
    has_dtype = tensor.dtype == torch.bool or tensor.is_floating_point()
    return has_dtype and True in [tensor.shape == shape for shape in shapes]


def _additive(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    """A term of the scores, in which keys that the layer appended are not masked."""
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    return mask if mask.shape[-1] == keys else F.pad(mask, (0, keys - mask.shape[-1]))


def _project(inputs: list[Tensor], weight: Tensor, bias: _Maybe) -> list[Tensor]:
    """With the packed weight. As in stock, inputs that are one tensor share one product."""
    query, key, value = inputs
    if query is key and key is value:
        return list(F.linear(query, weight, bias).chunk(3, -1))
    size = query.shape[-1]
    sizes = [size, 2 * size] if key is value else [size, size, size]
    weights, biases = weight.split(sizes), [None] * 3 if bias is None else bias.split(sizes)
    parts = [F.linear(inputs[i], weights[i], biases[i]) for i in range(len(sizes))]
    return [parts[0], *parts[1].chunk(2, -1)] if key is value else parts


def attention_layer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: _Maybe,
    in_proj_bias: _Maybe,
    bias_k: _Maybe,
    bias_v: _Maybe,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: _Maybe,
    training: bool = True,
    key_padding_mask: _Maybe = None,
    need_weights: bool = True,
    attn_mask: _Maybe = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: _Maybe = None,
    k_proj_weight: _Maybe = None,
    v_proj_weight: _Maybe = None,
    static_k: _Maybe = None,
    static_v: _Maybe = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, _Maybe] | None:
    """None leaves an invalid call to stock, which has the error for it."""
    dims, size = query.dim(), embed_dim_to_check
    if dims not in (2, 3) or key.dim() != dims or key.shape[:-1] != value.shape[:-1]:
        return None
    if query.shape[1:] != (*key.shape[1:-1], size) or size % num_heads != 0:
        return None
    inputs = [query, key, value] if dims == 3 else [x.unsqueeze(1) for x in (query, key, value)]
    queries, batch, _ = inputs[0].shape
    all_heads, head_dim = batch * num_heads, size // num_heads

    if is_causal and attn_mask is None:
        return None
    # Where it can, stock masks the future itself and ignores the mask that says so.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    if is_causal and attn_mask is not None and attn_mask.dim() in (2, dims):
        attn_mask = None
    keys = (key if static_k is None else static_k.transpose(0, 1)).shape[0]
    if not _fits(attn_mask, (queries, keys), (all_heads, queries, keys)):
        return None
    if not _fits(key_padding_mask, (*query.shape[1:-1], keys)):
        return None
    if (bias_k is None) != (bias_v is None) or not _fits(in_proj_bias, (3 * size,)):
        return None
    if not _fits(bias_k, (1, 1, size)) or not _fits(bias_v, (1, 1, size)):
        return None
    for static in (static_k, static_v):
        if static is not None and (
            bias_k is not None or static.shape != (all_heads, keys, head_dim)
        ):
            return None

    if use_separate_proj_weight:
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        projected = []
        for index, weight in enumerate([q_proj_weight, k_proj_weight, v_proj_weight]):
            if weight is None or weight.shape != (size, inputs[index].shape[-1]):
                return None
            projected.append(F.linear(inputs[index], weight, biases[index]))
    else:
        if in_proj_weight is None or in_proj_weight.shape != (3 * size, size):
            return None
        if key.shape != value.shape:
            return None
        projected = _project(inputs, in_proj_weight, in_proj_bias)
    if bias_k is not None and bias_v is not None:
        projected[1] = torch.cat([projected[1], bias_k.repeat(1, batch, 1)])
        projected[2] = torch.cat([projected[2], bias_v.repeat(1, batch, 1)])
    q, k, v = [x.reshape(x.shape[0], all_heads, head_dim).transpose(0, 1) for x in projected]
    k, v = k if static_k is None else static_k, v if static_v is None else static_v
    if add_zero_attn:
        k, v = [torch.cat([x, x.new_zeros(all_heads, 1, head_dim)], 1) for x in (k, v)]

    keys = k.shape[1]
    mask = None if attn_mask is None or is_causal else _additive(attn_mask, query.dtype, keys)
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, query.dtype, keys).reshape(batch, 1, 1, keys)
        padding = padding.expand(-1, num_heads, -1, -1).flatten(0, 1)
        mask = padding if mask is None else mask + padding

    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        q, k = q * math.sqrt(1.0 / head_dim), k.transpose(1, 2)
        weights = F.softmax(torch.bmm(q, k) if mask is None else torch.baddbmm(mask, q, k), -1)
        weights = F.dropout(weights, dropout_p) if dropout_p > 0 else weights
        attended = torch.bmm(weights, v).transpose(0, 1)
        weights = weights.view(batch, num_heads, queries, keys)
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        q, k, v = [x.view(batch, num_heads, x.shape[1], head_dim) for x in (q, k, v)]
        if mask is not None and mask.dim() == 3:
            mask = mask.reshape(batch, num_heads, mask.shape[1], keys)
        attended = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        attended = attended.permute(2, 0, 1, 3)
    output = F.linear(attended.reshape(queries * batch, size), out_proj_weight, out_proj_bias)
    output = output.view(queries, batch, output.shape[1])
    if dims == 3:
        return output, weights
    return output.squeeze(1), None if weights is None else weights.squeeze(0)
