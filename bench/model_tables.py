"""The table of the whole-model benchmark."""

import argparse
import contextlib
import time

import torch

import mixprec
from bench.model_calls import WORKLOADS
from bench.setup import each_thread_count
from mixprec._accelerate import overrides
from mixprec._ops import recording
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _seconds(call: timing.Call, accelerated: bool) -> float:
    if not accelerated and overrides.KERNELS.is_installed():
        raise RuntimeError("another thread keeps the overrides in place, which would slow fp32")
    with mixprec.accelerate(force=True) if accelerated else contextlib.nullcontext():
        return timing.seconds_per_call(call)


def compare(ours: timing.Call, peer: timing.Call, budget: float) -> timing.Comparison:
    """As `timing.compare`, but only our side runs under accelerate()."""
    result = timing.Comparison([], [])
    sides = [(ours, True, result.ours), (peer, False, result.peer)]
    for call, accelerated, _ in sides:
        _seconds(call, accelerated)
    deadline = time.perf_counter() + budget
    while len(result.ours) < timing.MIN_PAIRS or time.perf_counter() < deadline:
        for call, accelerated, samples in sides:
            samples.append(_seconds(call, accelerated))
        sides.reverse()
    with recording() as products:
        _seconds(ours, True)
    if not products:
        raise RuntimeError("the accelerated side did not reach mixprec's kernels")
    return result


def print_all(options: argparse.Namespace) -> None:
    for threads in each_thread_count(options):
        columns = ("Work", "Precision", "Stock fp32, ms", "Accelerated, ms", "Speed-up")
        print_header(
            f"Unmodified models under accelerate(force=True), threads: {threads}", *columns
        )
        for name in options.workloads:
            title, make_call = WORKLOADS[name]
            for precision in options.precision:
                calls = make_call(DTYPES[precision]), make_call(torch.float32)
                result = compare(*calls, options.budget)
                times = (f"{1e3 * x:.1f}" for x in (result.peer_seconds, result.our_seconds))
                print_row(title, precision, *times, format_speedup(result))
