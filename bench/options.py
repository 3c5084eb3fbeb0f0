"""The command-line options that the benchmarks share. This module does not import torch."""

import argparse
from collections.abc import Sequence

from bench import machine

PRECISIONS = ("bf16", "fp16", "fp8", "fp8-delayed", "fp8-block")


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
