"""Finds norms over the last dimension, with their weights."""

from typing import Any

import torch
from torch.fx import Graph, Node

from mixprec._compile.calls import CASTS, example_dtype, name_of
from mixprec._compile.passes.edits import can_join, operands, replace
from mixprec._compile.passes.training.nodes import (
    are_alike,
    is_contiguous,
    is_filled_float,
    needs_gradient,
    outside_transforms,
    shape_of,
)
from mixprec._compile.spellings import NORMS, arguments_of
from mixprec._ops.training.norm import normalize


def _past_casts(node: Node) -> Node:
    user = next(iter(node.users), None)
    is_cast = len(node.users) == 1 and name_of(user) in CASTS and is_filled_float(user)
    return _past_casts(user) if user and is_cast and user.args[0] is node else node


def _weighted(node: Node) -> tuple[Node, Any]:
    """The product with a weight that follows a norm which has none, and that weight."""
    cast = _past_casts(node)
    user = next(iter(cast.users), None)
    others = [x for x in operands(user, "mul", 2) if x is not cast]
    fits = len(cast.users) == len(others) == 1 and is_filled_float(others[0])
    if user and fits and are_alike(shape_of(others[0]), shape_of(node)[-1:]):
        return user, others[0]
    return node, None


def _find_norm(node: Node, input: Node, dims: int, weight: Any, bias: Any, *options: Any) -> None:
    last = node
    if weight is None and bias is None:
        last, weight = _weighted(node)
    if not (dims == 1 and needs_gradient(last) and is_contiguous(last)) or (
        last is not node and not can_join(node, last)
    ):
        return
    # The kernel widens its input by itself.
    while (
        name_of(input) in CASTS
        and example_dtype(input) is torch.float32
        and is_filled_float(input.args[0])
        and can_join(input, node)
    ):
        input = input.args[0]  # type: ignore[assignment]
    kept, dtype = example_dtype(input), example_dtype(last)
    replace(last, normalize, input, weight, bias, *options, kept=kept, dtype=dtype)


def run(graph: Graph) -> None:
    for node in outside_transforms(graph):
        if (found := arguments_of(node, NORMS)) and is_filled_float(node):
            _find_norm(node, *found)
