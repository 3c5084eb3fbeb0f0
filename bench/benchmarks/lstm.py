"""A bf16 LSTM under `accelerate`, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import harness, layers
from bench.results import Row


class Outputs(torch.nn.LSTM):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input)[0]


def add_options(parser: harness.Parser) -> None:
    ours, peers = ["accelerate-tensors"], ["stock-fp32", "stock-bf16"]
    harness.add_sides(parser, ours + peers, ours=ours, peers=peers)


def measure(options: harness.Options) -> Iterator[Row]:
    steps, width = (2, 16) if options.tiny else (50, 512)
    layer, input = Outputs(width // 2, width, 2), torch.randn(steps, 32, width // 2)
    build = partial(layers.both_passes, layer, input, input_grad=False)
    yield from harness.compare(options, build, "LSTM training, 50 steps of 32 rows")
