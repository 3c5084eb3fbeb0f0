"""The table of the few-row benchmark. Each side rotates through three caches' worth of weights."""

import argparse
import copy
import functools
import itertools
import math
import statistics

import torch

import mixprec
from bench import machine
from bench.setup import each_thread_count
from mixprec._ops.frozen import PER_ROW, Scheme, frozen_linear
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row
from mixprec._tools.commands.timing import Call, compare, seconds_per_call

ROTATED_BYTES = 3 * machine.last_level_cache_bytes()
WEIGHT_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1, "fp8-block": 1, "int8": 1}
BLOCK = 128


class BlockScaledLinear(torch.nn.Module):
    """fp8 codes with a scale for each block, as published checkpoints have them."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        scale = layer.weight.detach().abs().amax() / 448
        self.codes = (layer.weight.detach() / scale).to(torch.float8_e4m3fn)
        self.scales = scale.repeat([math.ceil(size / BLOCK) for size in self.codes.shape])
        self.scheme = Scheme(PER_ROW, block_rows=BLOCK, block_cols=BLOCK)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return frozen_linear(input, self.codes, self.scales, None, self.scheme, input.dtype)


def new_layer(weights: str, in_features: int, out_features: int) -> torch.nn.Module:
    torch.manual_seed(0)
    layer = torch.nn.Linear(in_features, out_features, bias=False)
    if weights == "bf16":
        return mixprec.convert(layer.bfloat16(), "bf16")
    if weights == "fp8":
        return mixprec.quantize(layer, "fp8", activations="dynamic")
    if weights == "int8":
        return mixprec.quantize(layer, "int8", activations=None)
    return BlockScaledLinear(layer) if weights == "fp8-block" else layer


@functools.lru_cache(len(WEIGHT_BYTES))
def rotated_layers(weights: str, in_features: int, out_features: int) -> list[torch.nn.Module]:
    layer = new_layer(weights, in_features, out_features)
    count = math.ceil(ROTATED_BYTES / (in_features * out_features * WEIGHT_BYTES[weights]))
    return [layer] + [copy.deepcopy(layer) for _ in range(count - 1)]


def layer_call(weights: str, rows: int, in_features: int, out_features: int) -> Call:
    layers = itertools.cycle(rotated_layers(weights, in_features, out_features))
    dtype = torch.bfloat16 if weights == "bf16" else torch.float32
    input = torch.randn(rows, in_features, dtype=dtype)
    return lambda: next(layers)(input)


def memory_bandwidth() -> float:
    """Bytes per second of the faster of two stock passes that only read."""
    matrix, vector = torch.ones(2 * ROTATED_BYTES // 16384, 4096), torch.ones(4096)
    return matrix.nbytes / min(
        statistics.median(seconds_per_call(read) for _ in range(7))
        for read in (matrix.sum, lambda: matrix @ vector)
    )


@torch.no_grad()
def print_all(options: argparse.Namespace) -> None:
    for threads in each_thread_count(options):
        bandwidth = memory_bandwidth()
        print_header(
            f"Threads: {threads}. Stock's fastest read of memory: {bandwidth / 1e9:.1f} GB/s",
            *("M x K x N", "Weights", "Stock fp32, us", "Ours, us", "Speed-up"),
            *("Weights read, GB/s", "Of that read"),
        )
        for shape, weights in itertools.product(options.shapes, options.precision):
            calls = layer_call(weights, *shape), layer_call("fp32", *shape)
            result = compare(*calls, options.budget)
            rate = shape[1] * shape[2] * WEIGHT_BYTES[weights] / result.our_seconds
            print_row(
                " x ".join(map(str, shape)),
                weights,
                f"{result.peer_seconds * 1e6:.0f}",
                f"{result.our_seconds * 1e6:.0f}",
                format_speedup(result),
                f"{rate / 1e9:.1f}",
                f"{rate / bandwidth:.0%}",
            )
