"""Activation checkpoints in Dynamo's graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from mixprec._torch.lookup import private
from mixprec._torch.tensors import version

_TAG = private("torch._higher_order_ops.wrap:tag_activation_checkpoint", "mixprec.compile")


def _checkpoint(function: Callable[..., Any], inputs: tuple[Any, ...], contexts: Any) -> Any:
    """Dynamo has made arguments of the buffers too, and stock refuses one that the body changes."""
    hidden = {
        at: x for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and not x.requires_grad
    }
    unchanged = [(x, version(x)) for x in hidden.values() if not x.is_inference()]

    def run(*given: Any) -> Any:
        if any(version(x) != before for x, before in unchanged):
            raise RuntimeError("an input of a checkpoint was changed in place before backward")
        return function(*(hidden.get(at, x) for at, x in enumerate(given)))

    shown = (None if at in hidden else x for at, x in enumerate(inputs))
    result = checkpoint(run, *shown, use_reentrant=False, context_fn=contexts)
    unchanged = [(x, before) for x, before in unchanged if version(x) == before]
    return result


def run_as_checkpoint(
    node: Node,
    module: GraphModule,
    rewrite: Callable[[GraphModule], Any],
) -> None:
    """If the node marks one, has it recompute what ``rewrite`` makes of its graph.

    The mark is meant for AOTAutograd. Run as it is, it would draw new masks for dropout.
    """
    if node.target is not _TAG:
        return
    body: Any = module.get_submodule(node.args[0].target)  # type: ignore[union-attr,arg-type]
    function, contexts = rewrite(body), body.meta.get("_checkpoint_context_fn", noop_context_fn)

    def recompute(*inputs: Any) -> Any:
        return _checkpoint(function, inputs, contexts)

    node.target, node.args, node.kwargs = recompute, node.args[1:], {}
