"""A converted Linear layer, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import harness, layers
from bench.results import Row
from bench.tools import TRAINABLE


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TRAINABLE, ours=["bf16", "fp8"], peers=["stock-fp32", "stock-bf16"])
    layers.add_shapes(parser, layers.GEMM_SHAPES)


def measure(options: harness.Options) -> Iterator[Row]:
    for m, k, n in layers.shapes(options):
        build = partial(layers.both_passes, torch.nn.Linear(k, n), torch.randn(m, k))
        yield from harness.compare(options, build, "Linear training", f"{m} x {k} x {n}")
