"""``python -m mixprec bench``: a short Markdown table of Linear's speed on this machine."""

import argparse
import copy
import functools
from typing import Any, NamedTuple

import torch

import mixprec
from mixprec._core.backends import current_backend
from mixprec._tools.commands import timing
from mixprec._tools.commands.info import cpu_name
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row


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


def _call(layers: torch.nn.ModuleList, work: Work, rows: int) -> timing.Call:
    dtype = next(layers.parameters()).dtype
    input = torch.randn(rows, work.in_features, dtype=dtype, requires_grad=work.training)
    gradient = torch.randn(rows, work.out_features, dtype=dtype)

    def call() -> None:
        with torch.set_grad_enabled(work.training):
            for layer in layers:
                output = layer(input)
                if work.training:
                    torch.autograd.grad(output, (input, *layer.parameters()), gradient)

    return call


def _compare(work: Work, dtype: torch.dtype, budget: float) -> list[tuple[str, str]]:
    """For each precision: both times and the speed-up, with tensors of `dtype` on both sides."""
    layer = torch.nn.Linear(work.in_features, work.out_features, dtype=dtype)
    stock = torch.nn.ModuleList(copy.deepcopy(layer) for _ in range(work.copies))
    stock_call = functools.partial(_call, stock, work)
    rows = timing.largest_affordable(stock_call, work.rows, SLOWEST_PEER_SECONDS)
    cells = []
    for precision in PRECISIONS:
        ours = mixprec.convert(copy.deepcopy(stock), precision)
        result = timing.compare(_call(ours, work, rows), stock_call(rows), budget)
        times = (1e3 * s / work.copies for s in (result.our_seconds, result.peer_seconds))
        speedup = format_speedup(result) + ("" if rows == work.rows else f" at M={rows}")
        cells.append(("{:.2f} / {:.2f}".format(*times), speedup))
    return cells


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.budget <= 3600:
        raise SystemExit(f"error: --budget must be from 0 to 3600 seconds, got {arguments.budget}")
    print(f"- CPU: {cpu_name()}, {torch.get_num_threads()} threads")
    print(f"- mixprec {mixprec.__version__} on {current_backend()[0]}, torch {torch.__version__}")
    print("- Speed-ups are medians of paired ratios, with quartiles. Above 1, mixprec is faster.")
    print("- Both sides hold fp32 tensors against stock fp32, and bf16 ones against stock bf16.")
    print_header(
        "Linear",
        "M x K x N",
        "pass",
        "precision",
        *(t for peer in ("fp32", "bf16") for t in ("ms, ours / stock", f"against stock {peer}")),
    )
    for work in WORK:
        peers = [_compare(work, t, arguments.budget) for t in (torch.float32, torch.bfloat16)]
        for precision, fp32_cells, bf16_cells in zip(PRECISIONS, *peers, strict=True):
            print_row(
                f"{work.rows} x {work.in_features} x {work.out_features}",
                "forward and backward" if work.training else "forward",
                precision,
                *fp32_cells,
                *bf16_cells,
            )
    return 0
