"""1 to 16 rows through a frozen Linear layer, as in decoding."""

from collections.abc import Iterator

from bench import harness, layers
from bench.results import Row
from bench.tools import TOOLS

SHAPES = [(m, k, n) for k, n in [(4096, 4096), (4096, 14336), (576, 1536)] for m in (1, 4, 16)]


def add_options(parser: harness.Parser) -> None:
    peers = ["stock-fp32", "stock-bf16", "quantize_dynamic"]
    harness.add_sides(parser, TOOLS, ours=["bf16-tensors", "fp8-frozen", "int8"], peers=peers)
    layers.add_shapes(parser, SHAPES)
    parser.add_argument("--cached", action="store_true", help="reuse one copy of the weights")
    parser.set_defaults(budget=1.0)


def measure(options: harness.Options) -> Iterator[Row]:
    work = "GEMV on one copy" if options.cached else "GEMV"
    return layers.compare_forward(options, work, from_memory=not options.cached)
