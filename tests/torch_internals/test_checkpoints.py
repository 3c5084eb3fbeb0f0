"""How Dynamo marks an activation checkpoint."""

import contextlib

import torch
from torch.utils.checkpoint import checkpoint

from mixprec._torch.capture import capture_settings
from mixprec._torch.checkpoints import run_as_checkpoint

entered = []


@contextlib.contextmanager
def noting(name):
    entered.append(name)
    yield


def contexts():
    return noting("forward"), noting("again")


def test_a_marked_body_is_rewritten_and_recomputed_with_the_same_masks():
    """The mark is tag_activation_checkpoint, and its body has the _checkpoint_context_fn."""
    bodies = []

    def backend(module, inputs):
        for node in module.graph.nodes:
            run_as_checkpoint(node, module, lambda body: bodies.append(body) or body)
        module.recompile()
        return module.forward

    def body(x):
        return torch.nn.functional.dropout(x, 0.5)

    @torch.compile(backend=backend, fullgraph=True)
    def function(x):
        return checkpoint(body, x, use_reentrant=False, context_fn=contexts)

    ones = torch.ones(200, requires_grad=True)
    with capture_settings():
        output = function(ones)
    output.sum().backward()
    assert len(bodies) == 1
    assert entered == ["forward", "again"]
    assert output.unique().tolist() == [0, 2]
    assert torch.equal(ones.grad, output)
