"""Turns each leaf into the operator that it stands for, with its tensors as inputs of the graph."""

from typing import Any

from torch.fx import Graph, Node

from mixprec._compile.calls import name_of
from mixprec._compile.leaves import Leaves
from mixprec._compile.passes.edits import replace
from mixprec._ops.frozen import frozen_operator
from mixprec._torch.capture import example_of, fake_beside, set_example

_FIELDS = ("codes", "scales", "bias")  # in the order of a leaf's operands


def expand(graph: Graph, leaves: Leaves) -> list[tuple[int, int]]:
    """For each input that now follows the graph's own, its leaf's key and its place there."""
    inputs: dict[tuple[int, int], Node] = {}
    last = [None, *graph.find_nodes(op="placeholder")][-1]
    for node in list(graph.nodes):
        if name_of(node) != "mp._leaf":
            continue
        call, key = leaves.call(*node.args), node.args[1]
        for at, name in enumerate(_FIELDS):
            if (tensor := getattr(call, name)) is not None and (key, at) not in inputs:
                with graph.inserting_after(last) if last else graph.inserting_before():
                    inputs[key, at] = last = graph.placeholder(f"leaf_{name}_{key}")
                set_example(last, fake_beside(example_of(node), tensor))
        nodes: dict[str, Any] = {name: inputs.get((key, at)) for at, name in enumerate(_FIELDS)}
        operator, fields = frozen_operator(call._replace(**nodes))
        replace(node, operator, *fields)
    return list(inputs)
