"""Rewrites to the operators of `_ops/training`, for all that needs a gradient.

Dropout is rewritten without one too. A reentrant checkpoint runs a call first without gradients
and then with them, and must draw the same masks.
"""

from torch.fx import Graph

from mixprec._compile.calls import erase_unused
from mixprec._compile.passes.training import attention, batches, formats, loss, pointwise, rows


def run(graph: Graph) -> None:
    for each in loss, attention, rows, batches, pointwise:
        each.run(graph)
        erase_unused(graph)
    formats.run(graph)
