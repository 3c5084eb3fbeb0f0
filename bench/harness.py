"""Runs one benchmark: the options that all share, the timing, and the record of each run."""

import argparse
import datetime
import gc
import importlib
import re
import shlex
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from bench import machine, results, tables
from bench.results import Row, Run, Speedup
from mixprec._core.backends import current_backend
from mixprec._core.system import cpu_name
from mixprec._tools import timing

Parser, Options = argparse.ArgumentParser, argparse.Namespace
Side = timing.Side


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text!r}")
    return float(text)


def _pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def add_sides(parser: Parser, names: Iterable[str], **defaults: list[str]) -> None:
    """Add --ours and --peers, with their defaults. `names` are all that the benchmark can build."""
    for option, default in defaults.items():
        help = f"any of %(choices)s (default: {' '.join(default)})"
        settings = {"nargs": "+", "choices": list(names), "metavar": "SIDE", "help": help}
        parser.add_argument(f"--{option}", default=default, **settings)


def wanted(options: Options, work: str, shape: str = "") -> bool:
    return bool(options.only.search(Row(work, shape).label))


def _speedup(comparison: timing.Comparison) -> Speedup:
    quartiles = comparison.quartiles and [round(ratio, 3) for ratio in comparison.quartiles]
    return Speedup(round(comparison.speedup, 3), quartiles, len(comparison.ratios))


def compare(
    options: Options, build: Callable[[str], Side | None], work: str, shape: str = ""
) -> Iterator[Row]:
    """A row for each of ours, against every peer. `build` gives None for a side that cannot run."""

    def built(names: list[str]) -> dict[str, Side]:
        sides = {}
        for name in names:
            torch.manual_seed(0)
            sides[name] = build(name)
        return {name: side for name, side in sides.items() if side}

    gc.collect()  # The last work's models.
    if not wanted(options, work, shape) or not (ours := built(options.ours)):
        return
    if not (peers := built(options.peers)):
        raise SystemExit(f"error: none of the peers can run {work}")
    timed = timing.alternate(list(ours.values()), list(peers.values()), options.budget)
    for name, comparisons in zip(ours, timed, strict=True):
        seconds = float(f"{statistics.median(comparisons[0].ours):.4g}")
        against = dict(zip(peers, map(_speedup, comparisons), strict=True))
        yield Row(work, shape, name, seconds, against)


def _destination_parser() -> Parser:
    parser = Parser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--results", type=Path, default=results.ROOT / "build/results", help="the folder to write")
    add("--cpu", default=cpu_name(), help="this CPU's name in folders and captions")
    return parser


def main(name: str, arguments: list[str]) -> None:
    benchmark = importlib.import_module(f"bench.benchmarks.{name}")
    parser = Parser(
        f"python -m bench {name}",
        description=benchmark.__doc__,
        parents=[_destination_parser()],
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--isa", choices=machine.ISA_ENVIRONMENTS, default="native", help="hold both sides to it")
    add("--threads", type=positive, nargs="+", default=sorted({1, torch.get_num_threads()}))
    add("--budget", type=_seconds, default=2.0, help="seconds for each work (default: %(default)s)")
    add("--only", type=_pattern, default="", metavar="REGEX", help="the works to run")
    add("--tiny", action="store_true", help="try the code on toy sizes, with no download")
    benchmark.add_options(parser)
    options = parser.parse_args(arguments)
    if options.tiny and options.results.resolve() == results.PUBLISHED:
        parser.error("the figures of --tiny do not belong in bench/results")
    path = results.path_of(options.results, options.cpu, name + "-tiny" * options.tiny)
    try:
        if path.exists():
            results.load(path)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None

    # Where the results go is no part of how to repeat them.
    command = f"{parser.prog} {shlex.join(_destination_parser().parse_known_args(arguments)[1])}"
    for threads in options.threads:
        torch.set_num_threads(threads)
        run = Run(
            options.cpu,
            options.isa,
            rows=[],
            threads=threads,
            backend=current_backend()[0],
            torch=torch.__version__.partition("+")[0],
            date=datetime.date.today().isoformat(),
            command=command.strip(),
            cpu_model=cpu_name(),
        )
        for row in benchmark.measure(options):
            run.rows.append(row)
            results.record(path, run)  # After each row, so that Ctrl-C keeps what is done.
            print(row.label, file=sys.stderr)
        if not run.rows:
            raise SystemExit("error: there is nothing to run with these options")
        print(f"\n{tables.markdown(run.rows)}\n")
        if len(means := tables.means(run.rows)) < len(run.rows):
            print(f"{tables.markdown(means)}\n")
        print(f"{tables.caption([run])}\nWrote {path}\n")
