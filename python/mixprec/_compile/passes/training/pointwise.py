"""Finds activations with their gates, rotary embeddings, and dropout with its residual."""

from typing import Any

from torch.fx import Graph, Node

from mixprec._compile.calls import apply, example_dtype, first_of, is_view, name_of, shift_of
from mixprec._compile.layouts import are_equal, have_equal_strides, strides_of
from mixprec._compile.passes.edits import can_join, dropout_of, operands, replace
from mixprec._compile.passes.training.nodes import (
    are_alike,
    is_contiguous,
    is_filled_float,
    needs_gradient,
    order_of,
    outside_transforms,
    shape_of,
)
from mixprec._ops.formulas import Function
from mixprec._ops.training.activation import activate
from mixprec._ops.training.dropout import dropout
from mixprec._ops.training.rotary import rotate
from mixprec._torch.capture import example_of

_ACTIVATIONS: dict[str, Any] = {
    "silu": lambda input, inplace=False: None if inplace else Function.SILU,
    "gelu": lambda input, approximate="none": (
        Function.GELU if approximate == "none" else Function.GELU_TANH
    ),
}


def _joined_with(node: Node, name: str) -> tuple[Node, Any]:
    """Its only user and that one's other operand, if that is such a call on equal shapes."""
    user = next(iter(node.users), None)
    others = [x for x in operands(user, name, 2) if x is not node]
    fits = len(node.users) == len(others) == 1 and is_filled_float(others[0])
    if user and fits and are_alike(shape_of(others[0]), shape_of(node)) and can_join(node, user):
        return user, others[0]
    return node, None


def _find_activation(node: Node) -> None:
    function, input = apply(_ACTIVATIONS[name_of(node)], node), first_of(node)
    last, other = _joined_with(node, "mul")
    if function is not None and (order := order_of(last)) is not None:
        replace(
            last,
            activate,
            input,
            other,
            function,
            order,
            kept=example_dtype(node),
            dtype=example_dtype(last),
        )


def _find_dropout(node: Node) -> None:
    input, p = dropout_of(node)
    if not (p and is_filled_float(node) and is_contiguous(node)):
        return
    last, residual = _joined_with(node, "add")
    if not is_contiguous(last):
        last, residual = node, None
    replace(last, dropout, input, p, residual, dtype=example_dtype(last))


def _is_half(part: Any, whole: Node, index: int) -> bool:
    """Whether it is that half of the last dimension."""
    view, shift = part, 0
    while view is not whole and isinstance(view, Node) and is_view(view):
        view, shift = first_of(view), shift + shift_of(view)
    if view is not whole or not needs_gradient(part):
        return False
    own, all = strides_of(example_of(part)), strides_of(example_of(whole))
    return (
        are_alike([*own.sizes[:-1], 2 * own.sizes[-1]], list(all.sizes))
        and have_equal_strides(own, all)
        and are_equal(shift, index * own.sizes[-1] * all.strides[-1])
    )


def _halves(tensors: Any, dim: Any = 0) -> Any:
    is_last = len(tensors) == 2 and dim in (-1, example_of(tensors[0]).dim() - 1)
    return tensors if is_last else None


def _find_rotary(node: Node) -> None:
    """x * cos + cat(-x2, x1) * sin."""
    (input, cos), (turned, sin) = (operands(x, "mul", 2) for x in operands(node, "add", 2))
    if (
        not needs_gradient(input)
        or name_of(turned) != "cat"
        or not (halves := apply(_halves, turned))
    ):
        return
    shape = shape_of(input)
    if (
        _is_half(second := operands(halves[0], "neg", 1)[0], input, 1)
        and _is_half(halves[1], input, 0)
        and are_alike(shape_of(node), shape)
        and all(
            is_filled_float(x) and not needs_gradient(x) and are_equal(shape_of(x)[-1], shape[-1])
            for x in (cos, sin)
        )
        and can_join(min(second, halves[1], *node.all_input_nodes), node)
        and (order := order_of(node)) is not None
    ):
        replace(node, rotate, input, cos, sin, order, dtype=example_dtype(node))


def run(graph: Graph) -> None:
    for node in outside_transforms(graph):
        if not node.users:  # It has become part of another.
            continue
        if name_of(node) in _ACTIVATIONS and needs_gradient(node):
            _find_activation(node)
        elif name_of(node) == "add":
            _find_rotary(node)
        else:
            _find_dropout(node)
