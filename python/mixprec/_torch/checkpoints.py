"""Activation checkpoints in Dynamo's graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from mixprec._torch.lookup import private

_TAG = private("torch._higher_order_ops.wrap:tag_activation_checkpoint", "mixprec.compile")


def run_as_checkpoint(
    node: Node,
    module: GraphModule,
    rewrite: Callable[[GraphModule], Any],
    may_write: Callable[[Node], bool],
) -> None:
    """If the node marks one, has it recompute what ``rewrite`` makes of its graph.

    The mark is meant for AOTAutograd. Run as it is, it would draw new masks for dropout.
    """
    if node.target is not _TAG:
        return
    body: Any = module.get_submodule(node.args[0].target)  # type: ignore[union-attr,arg-type]
    function, contexts = rewrite(body), body.meta.get("_checkpoint_context_fn", noop_context_fn)

    # Dynamo has made arguments of the buffers too, and a checkpoint refuses one that has changed.
    written = [any(map(may_write, x.users)) for x in body.graph.find_nodes(op="placeholder")]

    def recompute(*inputs: Any) -> Any:
        hidden = {
            at: x
            for at, x in enumerate(inputs)
            if written[at] and isinstance(x, torch.Tensor) and not x.requires_grad
        }
        return checkpoint(
            lambda *given: function(*(hidden.get(at, x) for at, x in enumerate(given))),
            *(None if at in hidden else x for at, x in enumerate(inputs)),
            use_reentrant=False,
            context_fn=contexts,
        )

    node.target, node.args, node.kwargs = recompute, node.args[1:], {}
