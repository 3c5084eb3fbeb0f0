"""Takes sizes from the graph's inputs, since asking a tensor for one would end its program."""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mixprec._compile.calls import name_of, tensor_of
from mixprec._compile.layouts import can_evaluate, evaluator
from mixprec._torch.capture import example_of, expression_of, set_example


def size_inputs(graph: Graph) -> dict[Any, Node]:
    """By their symbols."""
    sizes = (
        x for x in graph.find_nodes(op="placeholder") if isinstance(example_of(x), torch.SymInt)
    )
    named = {expression_of(example_of(node)): node for node in sizes}
    return {x: node for x, node in named.items() if isinstance(x, sympy.Symbol)}


def _asks_a_tensor(node: Node) -> bool:
    source = node.args[0] if name_of(node) == "getitem" else node
    return name_of(source) in ("size", "numel") and tensor_of(source.args[0]) is not None  # type: ignore[union-attr]


def _from_inputs(node: Node, inputs: dict[Any, Node]) -> Node | int:
    size = expression_of(example_of(node))
    if isinstance(size, int) or size in inputs:
        return inputs.get(size, size)
    if not can_evaluate(size, frozenset(inputs)):
        return node
    evaluate = evaluator(list(inputs), [size])

    def size_of(*values: int) -> int:
        return evaluate(*values)[0]

    with node.graph.inserting_before(node):
        new = node.graph.call_function(size_of, tuple(inputs.values()))
    set_example(new, example_of(node))
    return new


def run(graph: Graph) -> None:
    inputs = size_inputs(graph)
    sizes: dict[Node, Any] = {}
    for node in list(graph.nodes):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: sizes.get(x, x))
        if isinstance(example_of(node), (int, torch.SymInt)) and _asks_a_tensor(node):
            sizes[node] = _from_inputs(node, inputs)
