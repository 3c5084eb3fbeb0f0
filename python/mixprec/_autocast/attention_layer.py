"""``F.multi_head_attention_forward`` as the calls that it makes, for a region to intercept.

torch hands a function mode that call as a whole, and torch.compile does not trace into it.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Arguments(NamedTuple):
    """Those of the stock function."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim_to_check: int
    num_heads: int
    in_proj_weight: Any
    in_proj_bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    dropout_p: float
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None
    training: bool = True
    key_padding_mask: Tensor | None = None
    need_weights: bool = True
    attn_mask: Tensor | None = None
    use_separate_proj_weight: bool = False
    q_proj_weight: Any = None
    k_proj_weight: Any = None
    v_proj_weight: Any = None
    static_k: Tensor | None = None
    static_v: Tensor | None = None
    average_attn_weights: bool = True
    is_causal: bool = False


def _is_causal(call: _Arguments) -> bool:
    """Whether stock would ignore ``attn_mask`` and mask the future itself."""
    return call.is_causal and call.key_padding_mask is None and not call.need_weights


def _is_valid(call: _Arguments) -> bool:
    query, key, value, size = call.query, call.key, call.value, call.embed_dim_to_check
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    batch = key.shape[1:-1]  # It is empty for unbatched inputs.
    if query.shape[1:] != (*batch, size) or size % call.num_heads != 0:
        return False
    static = [x for x in (call.static_k, call.static_v) if x is not None]
    if (call.bias_k is None) != (call.bias_v is None) or (static and call.bias_k is not None):
        return False

    heads = call.num_heads * math.prod(batch)
    keys = key.shape[0] if call.static_k is None else call.static_k.shape[1]
    shapes: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (call.in_proj_bias, (3 * size,)),
        (call.bias_k, (1, 1, size)),
        (call.bias_v, (1, 1, size)),
        (call.key_padding_mask, (*batch, keys)),
        *[(x, (heads, keys, size // call.num_heads)) for x in static],
    ]
    if call.use_separate_proj_weight:
        weights = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
        shapes += [(weights[i], (size, x.shape[-1])) for i, x in enumerate([query, key, value])]
    else:
        weights = [call.in_proj_weight]
        shapes += [(call.in_proj_weight, (3 * size, size)), (value, (*key.shape,))]
    mask = call.attn_mask
    if mask is not None and not (_is_causal(call) and mask.dim() in (2, query.dim())):
        rows = (query.shape[0],) if mask.dim() == 2 else (heads, query.shape[0])
        # Stock checks the mask against `key`, even if it then attends to `static_k`.
        shapes += [(mask, (*rows, keys)), (mask, (*rows, key.shape[0]))]
    for tensor, shape in shapes:
        if tensor is not None and tensor.shape != shape:
            return False
        if tensor is not None and not (tensor.is_floating_point() or tensor.dtype == torch.bool):
            return False
    return True not in [x is None for x in weights] and (mask is not None or not call.is_causal)


def _project(call: _Arguments, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """As in stock, inputs that are one tensor share one product with the packed weight."""
    size, bias, packed = query.shape[-1], call.in_proj_bias, not call.use_separate_proj_weight
    if packed and query is key and key is value:
        return list(F.linear(query, call.in_proj_weight, bias).chunk(3, -1))
    sizes = [size, 2 * size] if packed and key is value else [size] * 3
    weights = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
    weights = call.in_proj_weight.split(sizes) if packed else weights
    biases = [None] * 3 if bias is None else bias.split(sizes)
    parts = [F.linear([query, key, value][i], weights[i], biases[i]) for i in range(len(sizes))]
    return parts if len(parts) == 3 else [parts[0], *parts[1].chunk(2, -1)]


def _heads(call: _Arguments, batch: int) -> list[Tensor]:
    """Queries, keys and values, as [batch * heads, length, features]."""
    inputs = [x if x.dim() == 3 else x.unsqueeze(1) for x in (call.query, call.key, call.value)]
    q, k, v = _project(call, *inputs)
    if call.bias_k is not None and call.bias_v is not None:
        k = torch.cat([k, call.bias_k.repeat(1, batch, 1)])
        v = torch.cat([v, call.bias_v.repeat(1, batch, 1)])
    heads, features = batch * call.num_heads, call.embed_dim_to_check // call.num_heads
    q, k, v = [x.reshape(x.shape[0], heads, features).transpose(0, 1) for x in (q, k, v)]
    k = k if call.static_k is None else call.static_k
    v = v if call.static_v is None else call.static_v
    if call.add_zero_attn:
        k, v = [torch.cat([x, x.new_zeros(heads, 1, features)], 1) for x in (k, v)]
    return [q, k, v]


def _additive(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    return mask if mask.shape[-1] == keys else F.pad(mask, (0, keys - mask.shape[-1]))


def _mask(call: _Arguments, batch: int, keys: int) -> Tensor | None:
    """Both masks as one term of the scores. Keys that the layer appended are not masked."""
    mask, dtype = call.attn_mask, call.query.dtype
    mask = None if mask is None or _is_causal(call) else _additive(mask, dtype, keys)
    if call.key_padding_mask is None:
        return mask
    padding = _additive(call.key_padding_mask, dtype, keys).reshape(batch, 1, 1, keys)
    padding = padding.expand(-1, call.num_heads, -1, -1).flatten(0, 1)
    return padding if mask is None else mask + padding


def attention_layer(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None] | None:
    """None leaves an invalid call to stock, which has the error for it."""
    call = _Arguments(*args, **kwargs)
    if not _is_valid(call):
        return None
    batch = math.prod(call.query.shape[1:-1])
    q, k, v = _heads(call, batch)
    queries, keys, features = q.shape[1], k.shape[1], q.shape[2]
    mask, dropout = _mask(call, batch, keys), call.dropout_p if call.training else 0.0
    weights = None
    if call.need_weights:
        q, k = q * math.sqrt(1.0 / features), k.transpose(1, 2)
        weights = F.softmax(torch.bmm(q, k) if mask is None else torch.baddbmm(mask, q, k), -1)
        weights = F.dropout(weights, dropout) if dropout > 0 else weights
        attended = torch.bmm(weights, v).transpose(0, 1)
        weights = weights.view(*call.query.shape[1:-1], call.num_heads, queries, keys)
        weights = weights.mean(-3) if call.average_attn_weights else weights
    else:
        q, k, v = [x.view(batch, call.num_heads, x.shape[1], features) for x in (q, k, v)]
        if mask is not None and mask.dim() == 3:
            mask = mask.reshape(batch, call.num_heads, mask.shape[1], keys)
        attended = F.scaled_dot_product_attention(q, k, v, mask, dropout, _is_causal(call))
        attended = attended.permute(2, 0, 1, 3)
    rows = attended.reshape(queries * batch, call.embed_dim_to_check)
    output = F.linear(rows, call.out_proj_weight, call.out_proj_bias)
    return output.view(*call.query.shape[:-1], output.shape[1]), weights
