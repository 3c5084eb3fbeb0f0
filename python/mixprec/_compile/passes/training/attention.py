"""Finds attention that needs a gradient, or has dropout."""

from typing import Any

import torch
from torch.fx import Graph, Node

from mixprec._compile.calls import (
    example_dtype,
    first_of,
    has_memory,
    is_number,
    is_view,
    name_of,
    tensor_of,
)
from mixprec._compile.layouts import are_equal
from mixprec._compile.passes.edits import is_plain_float, replace
from mixprec._compile.passes.training.formats import is_rounded_next
from mixprec._compile.passes.training.nodes import (
    are_alike,
    is_filled_float,
    needs_gradient,
    order_of,
    outside_transforms,
    shape_of,
)
from mixprec._compile.spellings import ATTENTIONS, arguments_of
from mixprec._ops.training.attention import attention


def _shapes_fit(node: Node, heads: tuple[Node, ...], mask: Any) -> bool:
    """Only heads may be shared. Nothing else is broadcast, but for the mask."""
    if not all(is_filled_float(x) and len(shape_of(x)) == 4 for x in (node, *heads)):
        return False
    result, query, key, value = map(shape_of, (node, *heads))
    fits = are_alike(result[:3], query[:3]) and are_alike(key[:3], value[:3])
    if (tensor := tensor_of(mask)) is not None:
        fits = fits and (
            is_plain_float(mask) or (has_memory(tensor) and tensor.dtype is torch.bool)
        )
    return fits and are_equal(key[0], query[0])


def _merges_heads(node: Node) -> bool:
    """Whether its heads are only moved behind its positions, and then copied."""
    moves = all(name_of(x) in ("transpose", "permute") for x in node.users)
    return moves and all(
        name_of(y) in ("contiguous", "reshape", "flatten") for x in node.users for y in x.users
    )


def _is_callers(mask: Any) -> bool:
    """The caller may fill it again before the backward pass, or have made it in inference mode."""
    while isinstance(mask, Node) and is_view(mask):
        mask = first_of(mask)
    return isinstance(mask, Node) and not name_of(mask)


def _find(node: Node, heads: tuple[Node, ...], mask: Any, p: Any, *options: Any) -> None:
    causal, scale, cap, format = options
    is_wanted = is_number(p) and p < 1 and (p or needs_gradient(node))
    # The operator has no cap, and a call with a format has a backward pass of its own.
    if cap or format or not (is_wanted and _shapes_fit(node, heads, mask)):
        return
    order = (0, 2, 1, 3) if _merges_heads(node) else order_of(node)
    if order is not None and order[-1] == 3 and (p or not needs_gradient(mask)):
        dtype = example_dtype(node)
        format = torch.bfloat16 if dtype is torch.float32 and is_rounded_next(node) else dtype
        arguments = *heads, mask, p, (scale, causal, format), order
        replace(node, attention, *arguments, dtype=dtype, copies_mask=_is_callers(mask))


def run(graph: Graph) -> None:
    for node in outside_transforms(graph):
        if found := arguments_of(node, ATTENTIONS):
            _find(node, *found)
