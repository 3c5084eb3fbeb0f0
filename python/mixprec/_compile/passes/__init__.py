"""Rewrites that give each piece of mathematics one spelling. None knows a model's name."""

from torch.fx import Graph

from mixprec._compile.calls import erase_unused
from mixprec._compile.passes import activations, attention, images, norms, sizes, training


def run_all(graph: Graph) -> None:
    sizes.run(graph)
    erase_unused(graph)
    for each in activations, norms, attention, images:
        each.run(graph)
    erase_unused(graph)
    training.run(graph)
