"""``scaled_dot_product_attention`` in a region."""

from torch import Tensor

from mixprec._autocast.casts import output_dtype
from mixprec._core.numerics import DTYPES_16_BIT, Numerics
from mixprec._ops.attention import additive, attend, product_numerics
from mixprec._ops.checks import broadcasts_to
from mixprec._ops.fused_attention import attend_fused


def _understands(heads: list[Tensor], mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether the query's batch covers the other operands', and nothing is empty."""
    query, key, value = [x.shape for x in heads]
    if min(len(query), len(key), len(value)) < (3 if enable_gqa else 2):
        return False
    if query[-1] != key[-1] or key[-2] != value[-2] or 0 in [x.numel() for x in heads]:
        return False
    if enable_gqa and (query[-3] % key[-3] or query[-3] % value[-3]):
        return False
    end = -3 if enable_gqa else -2
    if not broadcasts_to(key[:end], query[:end]) or not broadcasts_to(value[:end], query[:end]):
        return False
    return mask is None or (mask.dim() > 1 and broadcasts_to(mask.shape, (*query[:-1], key[-2])))


def _stock_fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """Whether stock would give operands of these shapes and strides to its fused kernel."""
    same = 1 if gqa else 2
    if query.dim() != 4 or key.shape != value.shape or key.shape[:same] != query.shape[:same]:
        return False
    dense = query.stride(-1) == 1 and key.stride(-1) == 1 and value.stride(-1) == 1
    return (
        dense and key.dim() == 4 and (mask is None or not (mask.dim() == 3 or mask.requires_grad))
    )


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    if query.dim() < 3:
        return shared
    shared = shared.unsqueeze(0) if shared.dim() < 3 else shared
    if shared.shape[-3] == query.shape[-3]:
        return shared
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _with_one_batch(operand: Tensor, query: Tensor) -> Tensor:
    """As [batch, heads, rows, columns], with the query's batch."""
    if operand.dim() == 4 and query.dim() == 4 and operand.shape[0] == query.shape[0]:
        return operand
    inner = (1, *operand.shape)[-3:]
    return operand.expand(*query.shape[:-3], *inner).reshape(-1, *inner)


def attention(
    numerics: Numerics,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """As in a converted layer: 16-bit products even in fp8, and a float32 softmax."""
    mask, heads = attn_mask, [query, key, value]
    if (is_causal and mask is not None) or not 0 <= dropout_p <= 1:
        return None
    if not _understands(heads, mask, enable_gqa):
        return None
    numerics, dtype = product_numerics(numerics), output_dtype(query)
    if dropout_p > 0 or key.shape[-3:-2] != value.shape[-3:-2]:
        heads[1:] = [_for_each_head(x, query) for x in heads[1:]]
    if dropout_p > 0:
        return attend(heads, additive(mask), is_causal, dropout_p, False, numerics, scale)[0].to(
            dtype
        )
    if mask is not None and query.dim() > 4:
        mask = _with_one_batch(mask, query)
    heads = [_with_one_batch(x, query) for x in heads]
    attended = attend_fused(heads, mask, is_causal, DTYPES_16_BIT[numerics.precision], dtype, scale)
    if _stock_fuses(query, key, value, attn_mask, enable_gqa):
        return attended
    return attended.contiguous().view(*query.shape[:-1], -1)
