"""What the benchmarks of single layers share."""

import argparse
import copy
import functools
import itertools
import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import mixprec
from bench import harness, machine
from bench.harness import Options, Parser, Side
from bench.results import Row
from bench.tools import TOOLS

GEMM_SHAPES = [
    (128, 479, 1024),
    (256, 768, 768),
    (512, 768, 3072),
    (512, 3072, 768),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
]
# Weights in rotation come from memory once they fill the last cache this many times.
ROTATED_BYTES = 3 * machine.last_level_cache_bytes()
MAX_COPIES = 1024


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected MxKxN, got {text!r}")
    return tuple(map(int, text.split("x")))


def add_shapes(parser: Parser, default: list[tuple[int, int, int]]) -> None:
    help = "M rows through Linear(K, N)"
    parser.add_argument(
        "--shapes", type=_shape, nargs="+", default=default, metavar="MxKxN", help=help
    )


def shapes(options: Options) -> list[tuple[int, int, int]]:
    return [(min(options.shapes[0][0], 32), 48, 32)] if options.tiny else options.shapes


def both_passes(layer: nn.Module, input: Tensor, name: str, input_grad: bool = True) -> Side:
    tool = TOOLS[name]
    layer, (input,) = tool.load(copy.deepcopy(layer), input.detach())
    leaves = [*layer.parameters(), *([input.requires_grad_()] if input_grad else [])]
    forward = tool.forward(layer)
    with tool.around():
        gradient = torch.randn_like(forward(input))

    def call() -> None:
        torch.autograd.grad(forward(input), leaves, gradient)
        if name.startswith("fp8-delayed"):  # An optimizer's step would do this.
            mixprec.update_scales(layer)

    return tool.side(call, training=True)


@functools.lru_cache(len(TOOLS))
def _copies(name: str, k: int, n: int, rotated_bytes: int, threads: int) -> list:
    """`threads` is in the cache's key, since a peer may fix its threads when it is made."""
    tool, layer = TOOLS[name], nn.Linear(k, n)
    count = math.ceil(rotated_bytes / (k * n * (1 if tool.frozen else tool.dtype.itemsize)))
    originals = (copy.deepcopy(layer) for _ in range(max(1, min(count, MAX_COPIES))))
    return [tool.load(original, torch.randn(16, k))[0] for original in originals]


def linear_forward(m: int, k: int, n: int, rotated_bytes: int, name: str) -> Side:
    tool = TOOLS[name]
    layers = itertools.cycle(_copies(name, k, n, rotated_bytes, torch.get_num_threads()))
    input = torch.randn(m, k, dtype=tool.dtype)
    return tool.side(tool.forward(lambda: next(layers)(input)))


def compare_forward(options: Options, work: str, from_memory: bool) -> Iterator[Row]:
    rotated_bytes = ROTATED_BYTES if from_memory and not options.tiny else 0
    for (k, n), group in itertools.groupby(shapes(options), lambda shape: shape[1:]):
        for m, _, _ in group:
            build = functools.partial(linear_forward, m, k, n, rotated_bytes)
            yield from harness.compare(options, build, work, f"{m} x {k} x {n}")
        _copies.cache_clear()
