"""The command-line options that the benchmarks share. This module does not import torch."""

import argparse
import re
from collections.abc import Sequence

from bench import machine

PRECISIONS = ("bf16", "fp16", "fp8", "fp8-delayed", "fp8-block")
SHAPE_SETS = {
    "many-row": [
        (128, 479, 1024),
        (256, 768, 768),
        (512, 768, 3072),
        (512, 3072, 768),
        (1024, 1024, 1024),
        (2048, 2048, 2048),
    ],
    "few-row": [
        (m, k, n) for k, n in [(4096, 4096), (4096, 14336), (576, 1536)] for m in (1, 4, 16)
    ],
}


def _parse_threads(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def new_parser(
    name: str, description: str | None, precisions: Sequence[str] = PRECISIONS
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description)
    add = parser.add_argument
    add("--isa", choices=machine.ISA_ENVIRONMENTS, default="native", help="limit both sides")
    add("--backend", help="a name from mixprec.backends() (default: automatic)")
    add("--threads", type=_parse_threads, nargs="+", help="default: one, then all")
    if precisions:
        add("--precision", nargs="+", choices=precisions, default=["bf16", "fp8"])
    add(
        "--budget",
        type=float,
        default=1.0,
        help="seconds for each comparison (default: %(default)s)",
    )
    return parser


def _parse_shapes(text: str) -> list[tuple[int, int, int]]:
    text = "many-row" if text == "design" else text  # its other name
    if text in SHAPE_SETS:
        return SHAPE_SETS[text]
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected many-row, few-row or MxKxN, got {text!r}")
    m, k, n = map(int, text.split("x"))
    return [(m, k, n)]


class _JoinShapes(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None) -> None:
        namespace.shapes = [shape for shapes in values for shape in shapes]


def add_shapes(parser: argparse.ArgumentParser, *default: str) -> None:
    parser.add_argument(
        "--shapes",
        type=_parse_shapes,
        nargs="+",
        action=_JoinShapes,
        default=[shape for name in default for shape in SHAPE_SETS[name]],
        help=f"many-row, few-row, or MxKxN for Linear(K, N) (default: {' '.join(default)})",
    )
