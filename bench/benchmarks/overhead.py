"""What a call costs apart from its arithmetic: the forward pass of an 8 x 8 layer."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import harness
from bench.results import Row
from bench.tools import TOOLS


def add_options(parser: harness.Parser) -> None:
    peers = ["stock-fp32", "stock-bf16"]
    harness.add_sides(parser, TOOLS, ours=["bf16", "fp8", "int8"], peers=peers)


def _forward(gradients: bool, name: str) -> harness.Side | None:
    tool = TOOLS[name]
    if gradients and tool.frozen:
        return None
    layer, (input,) = tool.load(torch.nn.Linear(8, 8), torch.randn(8, 8))
    return tool.side(tool.forward(lambda: layer(input)), gradients)


def measure(options: harness.Options) -> Iterator[Row]:
    for gradients, work in (False, "8 x 8 Linear"), (True, "8 x 8 Linear with gradients"):
        for row in harness.compare(options, partial(_forward, gradients), work):
            if stock := row.against.get("stock-fp32"):
                row.values["Added to fp32, µs"] = round(1e6 * row.seconds * (1 - stock.ratio), 1)
            yield row
