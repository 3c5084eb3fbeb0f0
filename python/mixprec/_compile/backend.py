"""The backend of ``torch.compile``: passes, and then programs for all that needs no gradient."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule

from mixprec._compile import passes, timing
from mixprec._compile.assembly import assemble
from mixprec._compile.calls import name_of, note_aliasing
from mixprec._compile.passes.leaves import expand
from mixprec._compile.passes.training.formats import skip_dispatcher
from mixprec._compile.roles import assign_roles
from mixprec._compile.schedule import schedule
from mixprec._ops.capturing import current
from mixprec._torch.checkpoints import run_as_checkpoint

# They change the layout of an earlier value, of which the graph then has no record.
_RESHAPES_IN_PLACE = frozenset(
    (
        "t_",
        "transpose_",
        "squeeze_",
        "unsqueeze_",
        "resize_",
        "resize_as_",
        "set_",
        "as_strided_",
        "swapdims_",
        "swapaxes_",
    )
)


def _prepared(module: GraphModule) -> Graph:
    """A copy, since Dynamo goes on to read the inputs of its own."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.op == "call_function" and not node.args and "input" in node.kwargs:
            options = dict(node.kwargs)  # All else looks for it in the first place.
            node.args, node.kwargs = (options.pop("input"),), options
        note_aliasing(node)
        run_as_checkpoint(node, module, _without_programs)
    return graph


def _can_fuse(graph: Graph) -> bool:
    for node in graph.nodes:
        if name_of(node) in _RESHAPES_IN_PLACE:
            warnings.warn(f"mixprec fuses nothing in a graph that calls {node.name}", stacklevel=1)
            return False
    return True


def _without_programs(module: GraphModule) -> Callable[..., Any]:
    if _can_fuse(graph := _prepared(module)):
        passes.run_all(graph)
        skip_dispatcher(graph)
    return GraphModule(module, graph).forward


def backend(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    if not _can_fuse(graph := _prepared(module)):
        return GraphModule(module, graph).forward
    places = expand(graph, current.leaves)
    passes.run_all(graph)
    roles = assign_roles(graph)
    graph = assemble(schedule(graph, roles), roles)
    skip_dispatcher(graph)
    fused = GraphModule(module, graph)
    forward = fused.forward

    def run(*inputs: Any) -> Any:
        if places:
            inputs += current.leaves.tensors(places)
        parts = timing.current.parts
        return forward(*inputs) if parts is None else timing.TimedRun(fused, parts).run(*inputs)

    return run
