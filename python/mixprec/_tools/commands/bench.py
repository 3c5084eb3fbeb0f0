"""``python -m mixprec bench``: a short Markdown table of Linear's speed on this machine."""

import argparse
import copy
import statistics
from typing import Any, NamedTuple

import torch

from mixprec._core.backends import current_backend
from mixprec._core.system import cpu_name
from mixprec._core.version import VERSION
from mixprec._tools import timing
from mixprec.nn._conversion.convert import convert


class Work(NamedTuple):
    rows: int
    in_features: int
    out_features: int
    training: bool
    copies: int = 1  # of the layer, so that few rows find their weights in memory, not in cache


WORK = [
    Work(256, 768, 768, training=True),
    Work(512, 768, 3072, training=True),
    Work(512, 3072, 768, training=False),
    Work(1, 4096, 4096, training=False, copies=4),
]
PRECISIONS = ["bf16", "fp8"]
SLOWEST_PEER_SECONDS = 0.2


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time Linear against stock fp32 and stock bf16")
    parser.add_argument(
        "--budget", type=float, default=0.75, help="seconds for each comparison (default: 0.75)"
    )
    parser.set_defaults(run=run)


def _side(layers: torch.nn.ModuleList, work: Work) -> timing.Side:
    dtype = next(layers.parameters()).dtype
    input = torch.randn(work.rows, work.in_features, dtype=dtype, requires_grad=work.training)
    gradient = torch.randn(work.rows, work.out_features, dtype=dtype)

    def call() -> None:
        for layer in layers:
            output = layer(input)
            if work.training:
                torch.autograd.grad(output, (input, *layer.parameters()), gradient)

    return timing.Side(call, torch.enable_grad if work.training else torch.no_grad)


def _affordable(stock: torch.nn.ModuleList, work: Work) -> Work:
    """The same work on fewer rows, if stock is very slow. It is never run at a size that is."""
    rows = min(work.rows, 16)
    while rows < work.rows:
        side = _side(stock, work._replace(rows=rows))
        if 2 * min(timing.sample(side), timing.sample(side)) > SLOWEST_PEER_SECONDS:
            break
        rows = min(2 * rows, work.rows)
    return work._replace(rows=rows)


class _Cells(NamedTuple):
    speedup: float
    times: str
    text: str


def _compare(work: Work, dtype: torch.dtype, budget: float) -> list[_Cells]:
    """For each precision: both times and the speed-up, with tensors of `dtype` on both sides."""
    layer = torch.nn.Linear(work.in_features, work.out_features, dtype=dtype)
    stock = torch.nn.ModuleList(copy.deepcopy(layer) for _ in range(work.copies))
    timed = _affordable(stock, work)
    ours = [_side(convert(copy.deepcopy(stock), name), timed) for name in PRECISIONS]
    cells = []
    for (result,) in timing.alternate(ours, [_side(stock, timed)], budget):
        times = (f"{1e3 * statistics.median(samples) / work.copies:.2f}" for samples in result)
        text = f"{result.speedup:.2f}x"
        text += " ({:.2f}-{:.2f})".format(*result.quartiles) if result.quartiles else " (slow peer)"
        text += "" if timed == work else f" at M={timed.rows}"
        cells.append(_Cells(result.speedup, " / ".join(times), text))
    return cells


def _print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.budget <= 3600:
        raise SystemExit(f"error: --budget must be from 0 to 3600 seconds, got {arguments.budget}")
    print(f"- CPU: {cpu_name()}, {torch.get_num_threads()} threads")
    print(f"- mixprec {VERSION} on {current_backend()[0]}, torch {torch.__version__}")
    print("- Speed-ups are medians of paired ratios, with quartiles. Above 1, mixprec is faster.")
    print("- Both sides hold fp32 tensors against stock fp32, and bf16 ones against stock bf16.")
    print("- Best stock is the one of the two that mixprec gains less against.")
    print("\n### Linear\n")
    peers = (t for peer in ("fp32", "bf16") for t in ("ms, ours / stock", f"against stock {peer}"))
    _print_row("M x K x N", "pass", "precision", *peers, "against best stock")
    _print_row("---", *["---:"] * 7)
    for work in WORK:
        results = [_compare(work, t, arguments.budget) for t in (torch.float32, torch.bfloat16)]
        for precision, fp32, bf16 in zip(PRECISIONS, *results, strict=True):
            _print_row(
                f"{work.rows} x {work.in_features} x {work.out_features}",
                "forward and backward" if work.training else "forward",
                precision,
                *(fp32.times, fp32.text, bf16.times, bf16.text),
                f"{min(fp32.speedup, bf16.speedup):.2f}x",
            )
    return 0
