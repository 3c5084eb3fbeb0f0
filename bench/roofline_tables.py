"""The roofline table. A kernel alternates with a loop that runs at the limit which binds it."""

import argparse
import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import mixprec
from bench.few_rows_tables import ROTATED_BYTES, layer_call
from bench.setup import each_thread_count
from mixprec._core.backends import current_backend
from mixprec._ops import recording
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import print_header, print_row

ROUNDS = 500_000
SIDE = 1024
# By the kernel's name: the loop of its unit, and the products that a step adds to a 32-bit lane.
UNITS = {"gemm_i8": ("int8", 4), "gemm_i16": ("int16", 2), "gemm_bf16": ("bf16", 2)}


class Limit(NamedTuple):
    name: str
    call: timing.Call
    amount: float  # operations or bytes of one call


class Work(NamedTuple):
    title: str
    call: timing.Call
    operations: float
    bytes: float  # that must come from or go to memory


@functools.cache
def _loops(lanes: int) -> ctypes.CDLL:
    wide = ['-DVECTOR="zmm"', '-DVNNI_PREFIX=""'] if lanes == 16 else []
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peaks.c"), f"{folder}/peaks.so"
        subprocess.run(["cc", "-O2", "-shared", *wide, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _arithmetic_limit(kernel: str) -> Limit:
    unit, products = next((u for name, u in UNITS.items() if name in kernel), ("fma", 1))
    unit += "_vnni" if "vnni" in kernel and unit != "fma" else ""
    lanes = 16 if "avx512" in current_backend()[0] else 8
    call = functools.partial(getattr(_loops(lanes), f"{unit}_loop"), ctypes.c_long(ROUNDS))
    return Limit(unit.replace("_", " "), call, 2 * 12 * lanes * products * ROUNDS)


def _memory_limit() -> Limit:
    matrix, vector = torch.ones(ROTATED_BYTES // 16384, 4096), torch.ones(4096)
    read = min(matrix.sum, lambda: matrix @ vector, key=lambda f: timing.seconds_per_call(f, 3))
    return Limit("memory", read, matrix.nbytes)


def _layer(title: str, layer: nn.Module, input: torch.Tensor) -> Work:
    output = layer(input)
    operations = 2 * output.numel() * layer.weight.shape[1:].numel()
    return Work(title, lambda: layer(input), operations, input.nbytes + output.nbytes)


def _workloads() -> Iterator[Work]:
    rows, images = torch.randn(SIDE, SIDE), torch.randn(8, 128, 28, 28)
    for precision in ("fp16", "bf16", "fp8"):
        yield _layer(
            f"Linear, {precision}", mixprec.convert(nn.Linear(SIDE, SIDE), precision), rows
        )
    for rounding in ("dynamic", "per_row"):
        layer = mixprec.quantize(nn.Linear(SIDE, SIDE), "int8", rounding)
        yield _layer(f"Linear, int8 {rounding}", layer, rows)
    for precision, change in ("bf16", mixprec.convert), ("int8", mixprec.quantize):
        layer = change(nn.Conv2d(128, 128, 3, padding=1), precision)
        yield _layer(f"3 x 3 convolution, {precision}", layer, images)
    layer = mixprec.convert(nn.Conv2d(144, 144, 3, padding=1, groups=144), "bf16")
    yield _layer("Depthwise convolution, bf16", layer, torch.randn(16, 144, 56, 56))
    for weights, size in ("bf16", 2), ("fp8", 1), ("int8", 1):
        call = layer_call(weights, 1, 4096, 4096)
        yield Work(f"One row, {weights} weights", call, 2 * 4096**2, size * 4096**2)
    values = torch.randn(ROTATED_BYTES // 4)
    yield Work("amax", lambda: torch.ops.mp.amax(values), 0, values.nbytes)
    encode = functools.partial(torch.ops.mp.encode, values, torch.float8_e4m3fn)
    yield Work("Cast to fp8", encode, 0, 5 * len(values))
    yield _update(ROTATED_BYTES // 16)


def _update(count: int) -> Work:
    model = nn.Linear(count // SIDE, SIDE, bias=False)
    model, optimizer = mixprec.master_weights(model, torch.optim.AdamW(model.parameters()))
    model.weight.grad = torch.randn_like(model.weight)
    # What it reads: both halves of the weight, the gradient and two moments.
    return Work("AdamW on split master weights", optimizer.step, 0, 14 * model.weight.numel())


@torch.no_grad()
def print_all(options: argparse.Namespace) -> None:
    if options.threads != [1]:
        raise SystemExit("error: the limits are those of one core; leave out --threads")
    for _ in each_thread_count(options):
        if "avx" not in current_backend()[0]:
            raise SystemExit(f"error: there are no loops for the limits of {current_backend()[0]}")
        memory = _memory_limit()
        columns = ("Work", "Kernel", "Bound by", "Limit", "Reached", "Of the limit")
        print_header("One thread, in GOP/s or GB/s", *columns)
        for work in _workloads():
            with recording() as products:
                work.call()
            kernel = products[0].kernel if products else ""
            limit, amount = max(
                [(_arithmetic_limit(kernel), work.operations), (memory, work.bytes)],
                key=lambda pair: pair[1] * timing.seconds_per_call(pair[0].call) / pair[0].amount,
            )
            result = timing.compare(work.call, limit.call, options.budget)
            rates = limit.amount / result.peer_seconds, amount / result.our_seconds
            share = result.speedup * amount / limit.amount
            cells = (f"{rate / 1e9:.1f}" for rate in rates)
            print_row(work.title, kernel, limit.name, *cells, f"{share:.0%}")
