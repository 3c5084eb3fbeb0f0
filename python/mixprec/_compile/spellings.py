"""The arguments of attention and of norms, whichever call spells them.

Each function takes its call's own arguments, and gives None if one of the options is no constant.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mixprec._compile.calls import apply, is_number, name_of

Spellings = dict[str, Callable[..., Any]]


def _attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
    *,
    cap: float = 0.0,
    format: torch.dtype | None = None,
) -> Any:
    is_usual = is_causal is False or (is_causal is True and attn_mask is None)
    found = (query, key, value), attn_mask, dropout_p, is_causal, scale, cap, format
    return found if is_usual and (scale is None or is_number(scale)) else None


def _norm(
    input: Node,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *,
    centres: bool = True,
) -> Any:
    is_usual = isinstance(normalized_shape, (list, tuple)) and is_number(eps)
    return (input, len(normalized_shape), weight, bias, eps, centres) if is_usual else None


def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    # Stock's default is that of the type which it computes in.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(input, normalized_shape, weight, None, eps, centres=False)


ATTENTIONS: Spellings = {
    "scaled_dot_product_attention": _attention,
    "mp.attend": lambda q, k, v, mask, scale, cap, **options: _attention(
        q, k, v, mask, scale=scale, cap=cap, **options
    ),
    "mp._attention": lambda query, key, value, mask, scale, causal, format, dtype: _attention(
        query, key, value, mask, 0.0, causal, scale, format=format
    ),
}
NORMS: Spellings = {
    "layer_norm": _norm,
    "rms_norm": _rms_norm,
    "mp.normalize_rms": lambda input, eps, dtype: (input, 1, None, None, eps, False),
}


def arguments_of(node: Node, spellings: Spellings) -> Any:
    return apply(spellings[name], node) if (name := name_of(node)) in spellings else None
