"""Builds the graph that runs: the calls in stock, and a call of each program between them."""

import operator

from torch.fx import Graph, Node

from mixprec._compile.calls import is_pure
from mixprec._compile.programs import Program, roots_of
from mixprec._compile.roles import Roles
from mixprec._compile.schedule import Segment
from mixprec._compile.timing import REASON


def _needed_in_python(order: list[Node | Segment], roles: Roles) -> set[Node]:
    """Programs read a view through its layout, and keep their other results to themselves."""
    needed: set[Node] = set()
    for item in reversed(order):
        if isinstance(item, Segment):
            needed.update(
                x
                for step in item.steps
                for x in roots_of(step)
                if isinstance(x, Node) and x not in item.results
            )
        elif item in needed or not (item in roles.views or is_pure(item)):
            needed.update((item, *item.all_input_nodes))
    return needed


def assemble(order: list[Node | Segment], roles: Roles) -> Graph:
    graph, needed = Graph(), _needed_in_python(order, roles)
    copies: dict[Node, Node] = {}
    for item in order:
        if isinstance(item, Segment):
            outputs = [node for node in item.results if node in needed]
            program = Program(item, outputs, roles)
            inputs = tuple(copies[node] for node in program.inputs)
            sizes = tuple(copies[node] for node in roles.symbols.values())
            call = graph.call_function(program.run, (sizes, inputs))
            for index, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
        elif item in needed:
            copies[item] = graph.node_copy(item, copies.__getitem__)
            if item in roles.reasons or item in roles.views:
                copies[item].meta[REASON] = roles.reasons.get(item, "a view for a call in stock")
    return graph
