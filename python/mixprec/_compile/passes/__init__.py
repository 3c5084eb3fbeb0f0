"""Rewrites that give each piece of mathematics one spelling. None knows a model's name."""

from torch.fx import Graph

from mixprec._compile.calls import VIEWS, erase_unused
from mixprec._compile.passes import activations, attention, filters, norms

# What the passes may leave unused, and what Dynamo does.
_PURE = VIEWS | {
    *("add", "sub", "mul", "div", "neg", "pow", "square", "tanh", "erf", "sigmoid", "exp", "sqrt"),
    *(
        "rsqrt",
        "mean",
        "matmul",
        "softmax",
        "masked_fill",
        "repeat_interleave",
        "size",
        "dim",
        "tensor",
    ),
}


def run_all(graph: Graph) -> None:
    erase_unused(graph, _PURE)
    for each in activations, norms, attention, filters:
        each.run(graph)
    erase_unused(graph, _PURE)
