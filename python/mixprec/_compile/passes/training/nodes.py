"""What the passes for training ask of a node."""

import itertools
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from mixprec._compile.calls import transform_change
from mixprec._compile.layouts import MAX_DIMS, are_equal, strides_of
from mixprec._compile.passes.edits import is_plain_float
from mixprec._torch.capture import example_of, expression_of


def outside_transforms(graph: Graph) -> list[Node]:
    """The operators have no rules for torch.func."""
    depths = itertools.accumulate(map(transform_change, graph.nodes))
    return [node for node, depth in zip(graph.nodes, depths, strict=True) if not depth]


def shape_of(node: Any) -> list[Any]:
    return [*map(expression_of, example_of(node).shape)]


def is_filled_float(node: Any) -> bool:
    return (
        is_plain_float(node)
        and isinstance(example_of(node), Tensor)
        and 0 < example_of(node).dim() < MAX_DIMS
        and 0 not in shape_of(node)
    )


def needs_gradient(node: Any) -> bool:
    return is_filled_float(node) and example_of(node).requires_grad


def are_alike(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(are_equal, first, second))


def order_of(node: Node) -> tuple[int, ...] | None:
    """The order of dimensions in which the result is dense. Later views may rely on it."""
    order = strides_of(example_of(node)).dense_order()
    return None if order is None else tuple(order)


def is_contiguous(node: Node) -> bool:
    return strides_of(example_of(node)).is_dense()
