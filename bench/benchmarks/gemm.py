"""Many rows through a frozen Linear layer, against other 8-bit tools."""

from collections.abc import Iterator

from bench import harness, layers
from bench.results import Row
from bench.tools import TOOLS


def add_options(parser: harness.Parser) -> None:
    peers = ["stock-fp32", "stock-bf16", "quantize_dynamic"]
    harness.add_sides(parser, TOOLS, ours=["int8", "int8-per-row"], peers=peers)
    layers.add_shapes(parser, layers.GEMM_SHAPES)
    parser.set_defaults(budget=1.0)


def measure(options: harness.Options) -> Iterator[Row]:
    return layers.compare_forward(options, "Linear inference", from_memory=False)
