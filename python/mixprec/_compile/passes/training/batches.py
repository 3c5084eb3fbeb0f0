"""Finds BatchNorm in training, with a residual and a ReLU after it."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from mixprec._compile.calls import apply, example_dtype, first_of, is_number, name_of
from mixprec._compile.passes.edits import can_join, operands, replace
from mixprec._compile.passes.training.nodes import (
    are_alike,
    is_contiguous,
    is_filled_float,
    needs_gradient,
    order_of,
    outside_transforms,
    shape_of,
)
from mixprec._ops.training.batch_norm import normalize_batch


def _arguments(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    running = () if running_mean is running_var is None else (running_mean, running_var)
    vectors = *running, *(x for x in (weight, bias) if x is not None)
    is_usual = training is True and is_number(momentum) and is_number(eps)
    fits = is_filled_float(input) and all(
        is_filled_float(x) and are_alike(shape_of(x), shape_of(input)[1:2]) for x in vectors
    )
    return (input, weight, bias, running, momentum, eps) if is_usual and fits else None


def _next(node: Node) -> Any:
    """Its only user, if the two can become one call."""
    user = next(iter(node.users), None)
    fits = user and len(node.users) == 1 and is_filled_float(user) and can_join(node, user)
    return user if fits and order_of(user) == order_of(node) else None  # type: ignore[arg-type]


def _residual_of(node: Node, user: Any) -> Node | None:
    terms = operands(user, "add_" if name_of(user) == "add_" else "add", 2)
    others = [x for x in terms if x is not node]
    if len(others) != 1 or not is_filled_float(other := others[0]):
        return None
    # A sum that is left in the other term must be seen by nothing else.
    is_private = name_of(other) in ("batch_norm", "mp.normalize_batch") and len(other.users) == 1
    is_unseen = name_of(user) == "add" or first_of(user) is node or is_private
    return other if is_unseen and are_alike(shape_of(other), shape_of(node)) else None


def _find(node: Node, input: Node, weight: Any, bias: Any, running: Any, *numbers: float) -> None:
    # For any other order, the example's strides are not those of stock's real result.
    order, dims = order_of(node), len(shape_of(node))
    is_last = dims in (4, 5) and order == (0, *range(2, dims), 1) == order_of(input)
    if not (is_last or is_contiguous(node)):
        return
    path = [node]
    if residual := _residual_of(node, _next(node)):
        path.append(_next(node))
    if has_relu := name_of(_next(path[-1])) in ("relu", "relu_"):
        path.append(_next(path[-1]))
    readers = (user for x in running for user in x.users if user.target is not F.batch_norm)
    if any(user < path[-1] for user in readers):  # Or its view may want them updated by then.
        path, residual, has_relu = [node], None, False
    arguments = input, weight, bias, residual, running, (*numbers, has_relu, order)
    replace(path[-1], normalize_batch, *arguments, dtype=example_dtype(path[-1]))
    for each in reversed(path[:-1]):
        node.graph.erase_node(each)


def run(graph: Graph) -> None:
    for node in outside_transforms(graph):
        if (
            node.target is F.batch_norm
            and needs_gradient(node)
            and (found := apply(_arguments, node))
        ):
            _find(node, *found)
