"""What the passes share."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from mixprec._compile.calls import (
    CASTS,
    apply,
    changes_mode,
    example_dtype,
    has_memory,
    is_idle_dropout,
    is_number,
    is_view,
    may_write,
    name_of,
    note_aliasing,
    tensor_of,
)
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._torch.capture import example_of, set_example


def is_plain_float(node: Any) -> bool:
    tensor = tensor_of(node)
    return tensor is not None and has_memory(tensor) and tensor.dtype in FLOAT_DTYPES


def uncast(node: Any) -> Any:
    """The value before any casts between floats, and before dropouts that do nothing."""
    while (
        (name_of(node) in CASTS or (isinstance(node, Node) and is_idle_dropout(node)))
        and example_dtype(node.args[0]) in FLOAT_DTYPES
        and example_dtype(node) in FLOAT_DTYPES
        and example_of(node).requires_grad == example_of(node.args[0]).requires_grad
    ):
        node = node.args[0]
    return node


def _dropped(input: Node, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    is_usual = training is True and inplace is False and is_number(p) and 0 < p < 1
    return (input, p) if is_usual else None


def dropout_of(node: Any) -> tuple[Any, float]:
    """The input and the probability of a dropout that does drop values, or else None and 0."""
    return (name_of(node) == "dropout" and apply(_dropped, node)) or (None, 0.0)


def operands(node: Any, name: str, count: int) -> tuple[Any, ...]:
    """The arguments of such a call, or else that many None."""
    fits = name_of(node) == name and len(node.args) == count and not node.kwargs
    return node.args if fits else (None,) * count


def _between(first: Node, last: Node) -> Iterator[Node]:
    node = last.prev
    while node is not first and node.op != "root":
        yield node
        node = node.prev


def has_write_between(first: Node, last: Node) -> bool:
    """A rewrite reads its operands later than the calls that it replaces did."""
    return any(not is_view(node) and may_write(node) for node in _between(first, last))


def can_join(first: Node, last: Node) -> bool:
    """Whether the earlier call may run where the later one does."""
    return not (has_write_between(first, last) or any(map(changes_mode, _between(first, last))))


def replace(node: Node, function: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
    """With a call that gives the same result."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments, options)
    set_example(new, example_of(node))
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new


def insert_before(user: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(function, arguments)
    set_example(node, function(*map_arg(arguments, example_of)))
    note_aliasing(node)
    return node
