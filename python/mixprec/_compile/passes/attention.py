"""Finds attention where it is spelled out, and keys and values that are repeated for each head."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from mixprec._compile.calls import apply, is_number, name_of, tensor_of
from mixprec._compile.passes.edits import (
    can_join,
    dropout_of,
    insert_before,
    is_plain_float,
    operands,
    replace,
    uncast,
)
from mixprec._compile.spellings import ATTENTIONS
from mixprec._torch.capture import example_of, expression_of


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float,
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT.to(query.dtype) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return F.dropout(scores.float().softmax(-1), dropout_p).to(value.dtype) @ value


def _over_keys(
    input: Node, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Node | None:
    return input if is_plain_float(input) and dim in (-1, example_of(input).dim() - 1) else None


def _unscaled(node: Any) -> tuple[Any, float]:
    """The value before any constant factors, and their product."""
    node = uncast(node)
    (left, right), (top, bottom) = operands(node, "mul", 2), operands(node, "div", 2)
    if is_number(left) or is_number(right):
        inner, factor = (right, left) if is_number(left) else (left, right)
    elif is_number(bottom) and bottom != 0:
        inner, factor = top, 1 / bottom
    else:
        return node, 1.0
    source, more = _unscaled(inner)
    return source, factor * more


def _scores(node: Any) -> tuple[Node, float, float] | None:
    """The product of queries and keys, its scale and the cap."""
    (node, scale), cap = _unscaled(node), 0.0
    if name_of(node) == "tanh" and scale > 0:
        cap, (node, scale) = scale, _unscaled(operands(node, "tanh", 1)[0])
        scale *= cap
    return (node, scale, cap) if operands(node, "matmul", 2)[0] is not None else None


def _untransposed(node: Any) -> Any:
    base, *dims = operands(uncast(node), "transpose", 3)
    if base is not None and all(type(dim) is int for dim in dims):
        count = example_of(base).dim()
        return base if {dim % count for dim in dims} == {count - 2, count - 1} else None
    base, attribute = operands(uncast(node), "getattr", 2)
    return base if attribute == "mT" else None


def _feeds_only(first: Node, last: Node) -> bool:
    while first is not last and len(first.users) == 1:
        first = next(iter(first.users))
    return first is last


def _find_spelled_out(node: Node) -> Node:
    weights, value = operands(node, "matmul", 2)
    dropped, p = dropout_of(uncast(weights))
    softmax = uncast(dropped or weights)
    logits = uncast(apply(_over_keys, softmax)) if name_of(softmax) == "softmax" else None
    filled, hidden, fill = operands(logits, "masked_fill", 3)
    terms = operands(logits, "add", 2)
    options = [
        (logits, None),
        terms,
        terms[::-1],
        *([(filled, hidden)] if fill == -math.inf else []),
    ]
    for scores, mask in options:
        if (found := _scores(scores)) is None:
            continue
        product, scale, cap = found
        query, key = product.args[0], _untransposed(product.args[1])
        if key is not None and not can_join(uncast(product.args[1]), node):
            continue
        # Were the weights kept, there would be nothing to save.
        if (
            not all(map(is_plain_float, (node, query, key, value)))
            or not _feeds_only(product, node)
            or not can_join(product, node)
        ):
            continue
        if mask is not None and mask is hidden:
            mask = insert_before(node, torch.logical_not, mask)
        elif mask is not None and not is_plain_float(mask):
            continue
        return replace(
            node, attend, query, key, value, mask, scale, cap, **{"dropout_p": p} if p else {}
        )
    return node


def _unrepeated(node: Any) -> tuple[Node, Any] | None:
    """The [batch, heads, copies, length, features] that it merges, and the number of copies."""
    if name_of(node) not in ("reshape", "flatten") or tensor_of(node) is None:
        return None
    source: Any = node.args[0]
    sizes, merged = ([*map(expression_of, example_of(x).shape)] for x in (source, node))
    if (
        len(sizes) != 5
        or expression_of(example_of(source).stride(2)) != 0
        or merged != [sizes[0], sizes[1] * sizes[2], *sizes[3:]]
    ):
        return None
    return source, sizes[2]


def _group_heads(node: Node) -> None:
    if len(node.args) < 3 or not is_plain_float(node) or example_of(node).dim() != 4:
        return
    heads = [[*map(expression_of, example_of(x).shape[-4:-2])] for x in node.args[:3]]  # type: ignore[arg-type]
    if not heads[0] == heads[1] == heads[2] or len(heads[0]) != 2:
        return
    repeated: Any = node.args[1:3]
    key, value = map(_unrepeated, repeated)
    if key is None or value is None or key[1] != value[1] or not can_join(min(repeated), node):
        return
    for index, (source, _) in (1, key), (2, value):
        node.update_arg(index, insert_before(node, torch.select, source, 2, 0))
    if name_of(node) != "mp._attention":
        node.update_kwarg("enable_gqa", True)


def run(graph: Graph) -> None:
    for node in list(graph.nodes):
        found = _find_spelled_out(node) if name_of(node) == "matmul" else node
        if name_of(found) in ATTENTIONS:
            _group_heads(found)
