"""Sorts a graph's nodes into work for programs, views, and calls that stay in stock."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from mixprec._compile import rules
from mixprec._compile.calls import (
    aliases_first,
    apply,
    first_of,
    has_memory,
    is_view,
    name_of,
    shift_of,
    tensor_of,
    transform_change,
)
from mixprec._compile.layouts import Layout, have_equal_sizes, have_equal_strides, layout_of
from mixprec._compile.passes.sizes import size_inputs
from mixprec._compile.rules.site import Site, require
from mixprec._compile.work import Unsupported
from mixprec._core.numerics import DTYPES, FLOAT_DTYPES
from mixprec._torch.capture import example_of


@dataclass
class Roles:
    symbols: dict[Any, Node]  # the inputs that are sizes
    layouts: dict[Node, Layout] = field(default_factory=dict)
    views: dict[Node, Node] = field(default_factory=dict)  # with the node whose memory they share
    work: dict[Node, Any] = field(default_factory=dict)
    targets: dict[Node, Layout] = field(default_factory=dict)  # of work that writes into a tensor
    absorbed: set[Node] = field(default_factory=set)  # calls that the work of their only user runs
    reasons: dict[Node, str] = field(default_factory=dict)  # why a call stays in stock


def assign_roles(graph: Graph) -> Roles:
    roles = Roles(size_inputs(graph))
    symbols = frozenset(roles.symbols)
    hot: set[Node] = set()  # heavy work, and all that follows from it
    offsets: dict[Node, Any] = {}
    transforms = 0
    for node in list(graph.nodes):
        transforms += transform_change(node)
        if not hot.isdisjoint(node.all_input_nodes):
            hot.add(node)
        base = first_of(node)
        root, offsets[node] = node, 0
        # One result of several starts its own memory.
        if is_view(node) and not isinstance(example_of(roles.views.get(base, base)), (tuple, list)):
            root = roles.views[node] = roles.views.get(base, base)
            offsets[node] = offsets[base] + shift_of(node)
        value = example_of(node)
        is_dense = isinstance(value, torch.Tensor) and has_memory(value)
        is_placed = is_dense and (root is node or root in roles.layouts)
        if is_placed and (layout := layout_of(value, root, offsets[node], symbols)) is not None:
            roles.layouts[node] = layout
        if node in roles.views:
            _drop_if_identity(node, roles)
        elif node.op.startswith("call") and tensor_of(node) is not None:
            try:
                require(not transforms, "it is inside a transform")
                _find_work(node, roles, node in hot)
                hot.add(node)
            except Unsupported as reason:
                roles.reasons[node] = str(reason)
    return roles


def _drop_if_identity(node: Node, roles: Roles) -> None:
    """It would part two formulas."""
    base, layout = first_of(node), roles.layouts.get(node)
    is_returned = any(user.op == "output" for user in node.users)  # as an object of its own
    if (
        base in roles.work
        and layout is not None
        and not is_returned
        and not example_of(node).requires_grad
    ):
        own = roles.layouts[base]
        if have_equal_sizes(layout, own) and have_equal_strides(layout, own) and layout.offset == 0:
            node.replace_all_uses_with(base)
            node.graph.erase_node(node)


def _find_work(node: Node, roles: Roles, is_hot: bool) -> None:
    name = name_of(node)
    rule = rules.HEAVY.get(name) or rules.POINTWISE.get(name.removesuffix("_"))
    require(rule is not None or name == "copy_", "it has no rule")
    require(node in roles.layouts, "its result is no dense tensor of a known size")
    result = roles.layouts[node]
    require(not example_of(node).requires_grad, "it needs a gradient")
    require(
        result.dtype in FLOAT_DTYPES
        or (name.endswith("embedding") and result.dtype in (*DTYPES, torch.int8)),
        f"its result is {result.dtype}",
    )
    require(name in rules.HEAVY or is_hot, "it comes before the first layer")
    site = Site(node, result, roles.layouts)
    is_empty = [
        0 in roles.layouts[x].sizes for x in (node, *node.all_input_nodes) if x in roles.layouts
    ]
    require(not is_empty[0] and (name == "cat" or not any(is_empty)), "a tensor is empty")
    if name == "copy_":
        return _find_copy(site, roles)
    if aliases_first(node) and name != "getitem":
        # Nothing else can see a write to such a tensor, so the result is as good as a new one.
        require(
            first_of(node) in roles.work and len(first_of(node).users) == 1,
            "it writes to a tensor that is shared",
        )
    require(result.dense_order() is not None, "its result is not dense")
    work = rule and apply(rule, node, site)
    require(work is not None, "it has unusual arguments")
    roles.work[node] = work
    if name == "getitem":
        roles.absorbed.add(first_of(node))
        roles.reasons.pop(first_of(node))
    return None


def _find_copy(site: Site, roles: Roles) -> None:
    """Such as a cache's update."""
    require(len(site.node.args) == 2 and not site.node.kwargs, "it has unusual arguments")
    into, source = first_of(site.node), site.node.args[1]
    target, values = site.layout(into), site.layout(source)
    require(
        target.root.op == "placeholder"
        and values.root in roles.work
        and 0 not in target.strides
        and len(values.sizes) <= len(target.sizes),
        "its tensors may overlap",
    )
    site.node.replace_all_uses_with(into)
    roles.work[site.node], roles.targets[site.node] = source, target
