"""Puts filters and images into the order that int8 convolutions read: with their channels last."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from mixprec._compile.calls import (
    FROZEN,
    FROZEN_PACKED,
    aliases_first,
    first_of,
    may_write,
    name_of,
)
from mixprec._compile.layouts import dense_layout, have_equal_strides, strides_of
from mixprec._compile.passes.edits import insert_before, is_plain_float
from mixprec._ops.frozen import Scheme, multiplies_integers, with_channels_last
from mixprec._torch.capture import example_of, set_example

# They take images in either order, and keep it.
_ANY_ORDER = frozenset(
    (
        *("add", "sub", "mul", "div", "cat", "batch_norm", "clamp", "relu", "relu6", "hardtanh"),
        *("gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "leaky_relu"),
        *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
    )
)


def _reads_channels_last(node: Node) -> bool:
    """Whether it is a convolution whose filters suit that order. They are reordered if need be."""
    if name_of(node) not in FROZEN:
        return False
    arguments: Any = node.args
    codes, (*scheme, options) = example_of(arguments[1]), arguments[4 : 5 + len(Scheme._fields)]
    if not options or options[0] or options[1]:  # No program would run it.
        return False
    if name_of(node) in FROZEN_PACKED or codes.movedim(1, -1).is_contiguous():
        return True
    if is_integer := multiplies_integers(codes, Scheme(*scheme), *options[1:3]):
        node.update_arg(1, insert_before(node, with_channels_last, arguments[1]))
    return is_integer


def _is_channels_first(node: Any) -> bool:
    if (
        not is_plain_float(node)
        or not isinstance(image := example_of(node), Tensor)
        or image.requires_grad
    ):
        return False
    own = strides_of(image)
    return image.dim() == 4 and have_equal_strides(own, dense_layout(None, own.dtype, own.sizes))


def _may_change(node: Node, changed: dict[Node, None]) -> bool:
    """The users that are left get a copy, so none of them may share its memory with the others."""
    if aliases_first(node) and (first_of(node) not in changed or len(first_of(node).users) > 1):
        return False
    left = [user for user in node.users if user not in changed]
    return len(left) == len(node.users) or not any(map(may_write, left))


def run(graph: Graph) -> None:
    convolutions = {node for node in list(graph.nodes) if _reads_channels_last(node)}
    changed: dict[Node, None] = {}
    for node in graph.nodes if convolutions else ():
        follows = name_of(node).removesuffix("_") in _ANY_ORDER and "out" not in node.kwargs
        follows = follows and not changed.keys().isdisjoint(node.all_input_nodes)
        if (follows or node in convolutions) and _is_channels_first(node):
            changed[node] = None
    while unfit := [node for node in changed if not _may_change(node, changed)]:
        changed = {node: None for node in changed if node not in unfit}
    leaving = [node for node in changed if any(user not in changed for user in node.users)]
    entering = {x for node in changed for x in node.all_input_nodes if x not in changed}
    # A copy between the orders costs about what two convolutions save.
    copies = len(leaving) + sum(map(_is_channels_first, entering))
    if len(convolutions.intersection(changed)) <= 2 * copies:
        return
    for node in leaving:
        left = [user for user in node.users if user not in changed]
        with graph.inserting_before(min(left)):
            copy = graph.call_method("contiguous", (node,))
        set_example(copy, example_of(node))
        for user in left:
            user.replace_input_with(node, copy)
    for node in changed:
        image = example_of(node)
        set_example(node, image.new_empty(image.movedim(1, -1).shape).movedim(-1, 1))
