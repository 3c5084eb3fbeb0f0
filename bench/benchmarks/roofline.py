"""Each kernel against the measured limit of one core: its arithmetic unit, or memory.

The arithmetic limits come from loops that are compiled here, with ``cc``, for x86 vector units.
"""

import ctypes
import functools
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from bench import harness, layers
from bench.benchmarks import optimizer
from bench.harness import Side
from bench.results import Row
from bench.tools import TOOLS
from mixprec._core.backends import current_backend
from mixprec._ops import recording
from mixprec._tools import timing

ROUNDS = 500_000
# By the kernel's name: the loop of its unit, and the products that a step adds to a 32-bit lane.
UNITS = {"gemm_i8": ("int8", 4), "gemm_i16": ("int16", 2), "gemm_bf16": ("bf16", 2)}
WEIGHT_BYTES = {"bf16-tensors": 2, "fp8-frozen": 1, "int8": 1, "int8-weights": 1}


class Work(NamedTuple):
    title: str
    side: Side
    operations: float = 0
    bytes: float = 0  # That must come from or go to memory.


def add_options(parser: harness.Parser) -> None:
    parser.set_defaults(threads=[1], budget=0.5)


@functools.cache
def _loops(lanes: int) -> ctypes.CDLL:
    wide = ['-DVECTOR="zmm"', '-DVNNI_PREFIX=""'] if lanes == 16 else []
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peaks.c"), f"{folder}/peaks.so"
        subprocess.run(["cc", "-O2", "-shared", *wide, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _arithmetic_limit(kernel: str) -> Work:
    unit, products = next((u for name, u in UNITS.items() if name in kernel), ("fma", 1))
    has_vnni = kernel.endswith(("_vnni", "_avx512_bf16"))
    unit += "_vnni" if has_vnni and unit.startswith("int") else ""
    lanes = 16 if "avx512" in current_backend()[0] else 8
    call = functools.partial(getattr(_loops(lanes), f"{unit}_loop"), ctypes.c_long(ROUNDS))
    return Work(unit.replace("_", " "), Side(call), operations=2 * 12 * lanes * products * ROUNDS)


def _memory_limit(size: int) -> Work:
    """The faster of two stock passes that only read."""
    matrix, vector = torch.ones(size // 16384, 4096), torch.ones(4096)
    reads = Side(matrix.sum), Side(lambda: matrix @ vector)
    read = min(reads, key=lambda side: min(timing.sample(side) for _ in range(3)))
    return Work("memory", read, bytes=matrix.nbytes)


def _layer(title: str, name: str, layer: nn.Module, input: torch.Tensor) -> Work:
    layer, _ = TOOLS[name].load(layer)
    output = layer(input)
    operations = 2 * output.numel() * layer.weight.shape[1:].numel()
    side = TOOLS[name].side(lambda: layer(input))
    return Work(f"{title}, {name}", side, operations, input.nbytes + output.nbytes)


def _works(width: int, size: int) -> Iterator[Work]:
    for name in "fp16", "bf16", "fp8", "int8", "int8-per-row":
        yield _layer("Linear", name, nn.Linear(width, width), torch.randn(width, width))
    channels = width // 8
    for name in "bf16", "int8":
        layer = nn.Conv2d(channels, channels, 3, padding=1)
        yield _layer("3 x 3 convolution", name, layer, torch.randn(8, channels, 28, 28))
    channels = 9 * width // 64
    layer = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    yield _layer("Depthwise convolution", "bf16", layer, torch.randn(16, channels, 56, 56))
    for name, weight_bytes in WEIGHT_BYTES.items():
        side, count = layers.linear_forward(1, 4 * width, 4 * width, size, name), 16 * width**2
        yield Work(f"GEMV, {name}", side, 2 * count, weight_bytes * count)
    values = torch.randn(size // 4)
    yield Work("amax", Side(lambda: torch.ops.mp.amax(values)), bytes=values.nbytes)
    encode = functools.partial(torch.ops.mp.encode, values, torch.float8_e4m3fn)
    yield Work("Cast to fp8", Side(encode), bytes=5 * len(values))
    # It reads both halves of the weight, the gradient and two moments.
    step = optimizer.step("AdamW", [(size // 16,)], "master_weights")
    yield Work("AdamW on master weights", step, bytes=14 * (size // 16))


def _share(work: Work, limit: Work) -> float:
    """How many calls of the limit's loop the work amounts to."""
    return work.operations / limit.operations if limit.operations else work.bytes / limit.bytes


def measure(options: harness.Options) -> Iterator[Row]:
    if options.threads != [1]:
        raise SystemExit("error: the limits are those of one core, so leave out --threads")
    if "avx" not in current_backend()[0]:
        raise SystemExit(f"error: there are no loops for the limits of {current_backend()[0]}")
    width, size = (64, 1 << 17) if options.tiny else (1024, layers.ROTATED_BYTES)
    memory = _memory_limit(size)
    for work in _works(width, size):
        if not harness.wanted(options, work.title):
            continue
        with recording() as products:
            timing.sample(work.side)
        limits = _arithmetic_limit(products[0].kernel if products else ""), memory
        limit = max(limits, key=lambda limit: _share(work, limit) * timing.sample(limit.side))
        [[result]] = timing.alternate([work.side], [limit.side], options.budget)
        amount = work.bytes if limit is memory else work.operations
        values = {
            "Bound by": limit.title,
            "GOP/s or GB/s": round(amount / statistics.median(result.ours) / 1e9, 1),
            "Of the limit, %": round(100 * result.speedup * _share(work, limit)),
        }
        yield Row(work.title, values=values)
