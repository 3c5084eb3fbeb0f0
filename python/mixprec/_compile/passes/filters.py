"""Puts the codes of a convolution that are not packed into the order that its kernel reads."""

from typing import Any

from torch import Tensor
from torch.fx import Graph

from mixprec._compile.calls import name_of
from mixprec._compile.passes.edits import insert_before
from mixprec._ops.frozen import Scheme, multiplies_integers
from mixprec._torch.capture import example_of


def with_channels_last(codes: Tensor) -> Tensor:
    return codes.movedim(1, -1).contiguous().movedim(-1, 1)


def run(graph: Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node) not in ("mp._frozen", "mp._frozen_forward"):
            continue
        arguments: Any = node.args
        _, codes, _, _, *scheme, options, _ = arguments
        if (
            options
            and multiplies_integers(example_of(codes), Scheme(*scheme), *options[1:3])
            and not example_of(codes).movedim(1, -1).is_contiguous()
        ):
            node.update_arg(1, insert_before(node, with_channels_last, codes))
