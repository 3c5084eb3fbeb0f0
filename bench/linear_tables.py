"""The Linear benchmark's tables: speed, the overhead of a tiny layer, and saved bytes."""

import argparse
import itertools
import statistics
from dataclasses import replace

import torch

from bench import linear_calls as calls
from bench.linear_calls import Workload
from bench.setup import each_thread_count
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

# Each peer's column title, its call, and the dtype of both sides' tensors.
PEERS = {
    "fp32": ("stock fp32", calls.stock, torch.float32),
    "autocast": ("torch.autocast", calls.stock_autocast, torch.float32),
    "all-bf16": ("stock bf16, bf16 tensors", calls.stock, torch.bfloat16),
    "scaled-mm": ("torch._scaled_mm", calls.stock_scaled_mm, torch.float32),
}


def _compare(
    work: Workload, precision: str, peer: str, options: argparse.Namespace
) -> tuple[Workload, timing.Comparison]:
    """Return the comparison with what was timed: fewer rows if the peer is very slow."""
    _, make_call, dtype = PEERS[peer]
    work = replace(work, dtype=dtype, rotate=work.rows <= calls.FEW_ROWS)
    if peer != "fp32":
        rows = timing.largest_affordable(
            lambda rows: make_call(replace(work, rows=rows)), work.rows, options.peer_limit
        )
        work = replace(work, rows=rows)
    return work, timing.compare(calls.ours(work, precision), make_call(work), options.budget)


def print_speed(precision: str, training: bool, options: argparse.Namespace) -> None:
    peers = [p for p in options.peers if p != "scaled-mm" or precision.startswith("fp8")]
    if not peers:
        return
    print_header(
        f"{precision}, {'forward and backward' if training else 'forward'}, "
        f"threads: {torch.get_num_threads()}",
        "M x K x N",
        *(title for p in peers for title in ("ms, ours / peer", f"against {PEERS[p][0]}")),
        "our GFLOP/s",
    )
    speedups: dict[str, list[float]] = {peer: [] for peer in peers}
    for m, k, n in options.shapes:
        cells, rates = [], []
        for peer in peers:
            work, result = _compare(Workload(m, k, n, training), precision, peer, options)
            cells.append(f"{result.our_seconds * 1e3:.2f} / {result.peer_seconds * 1e3:.2f}")
            cells.append(format_speedup(result) + ("" if work.rows == m else f" at M={work.rows}"))
            rates.append(work.operations / result.our_seconds / 1e9)
            speedups[peer].append(result.speedup)
        print_row(f"{m} x {k} x {n}", *cells, f"{rates[0]:.0f}")
    means = [f"**{statistics.geometric_mean(speedups[peer]):.2f}x**" for peer in peers]
    print_row("geometric mean", *(cell for mean in means for cell in ("", mean)), "")


def _tiny_forward(precision: str | None) -> timing.Call:
    layer, input = torch.nn.Linear(8, 8), torch.randn(8, 8)
    model = calls.convert(layer, precision) if precision else layer
    return lambda: model(input)


def print_overhead(options: argparse.Namespace) -> None:
    print_header("An 8 x 8 layer, forward", "Precision", "Grad", "Ours, us", "Stock", "Extra")
    for precision, grad in itertools.product(options.precision, (False, True)):
        with torch.set_grad_enabled(grad):
            result = timing.compare(_tiny_forward(precision), _tiny_forward(None), options.budget)
        seconds = result.our_seconds, result.peer_seconds, result.extra_seconds
        print_row(precision, "on" if grad else "off", *(f"{s * 1e6:.1f}" for s in seconds))


def _saved_bytes(layer: torch.nn.Module, input: torch.Tensor) -> int:
    """What a forward pass keeps for backward, apart from the layer's own parameters."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(input)
    for parameter in layer.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def print_memory(options: argparse.Namespace) -> None:
    m, k, n = options.shapes[0]
    input = torch.randn(m, k, requires_grad=True)
    stock = _saved_bytes(torch.nn.Linear(k, n), input)
    print_header(f"Saved for backward, {m} x {k} x {n}", "Precision", "Bytes", "Of fp32")
    print_row("stock fp32", f"{stock:,}", "1.000")
    for precision in options.precision:
        saved = _saved_bytes(calls.convert(torch.nn.Linear(k, n), precision), input)
        print_row(precision, f"{saved:,}", f"{saved / stock:.3f}")


def print_all(options: argparse.Namespace) -> None:
    for _ in each_thread_count(options):
        if "speed" in options.tables:
            for name, precision in itertools.product(options.passes, options.precision):
                print_speed(precision, name == "training", options)
    if "overhead" in options.tables:
        print_overhead(options)
    if "memory" in options.tables:
        print_memory(options)
