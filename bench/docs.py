"""Not a benchmark: it writes the docs' tables and the chart from bench/results."""

import argparse
import re
import shlex
import textwrap
from dataclasses import replace
from pathlib import Path

from bench import chart, results, tables
from bench.results import ROOT, Row, Run
from mixprec._core.atomic_files import write_atomically

TABLE = re.compile(r"^(<!-- table (.*?) -->\n)(?s:(?!<!-- ).)*?(<!-- end -->)$", re.MULTILINE)
# The chart's bars, as the queries of tables.
CHART = {
    "Training, compiled": "cpu=zen-5 of=training only=compiled",
    "Inference, compiled": "cpu=zen-5 of=compiled only=int[48]-compiled",
}


def select(
    cpu: str, of: str, isa: str = "native", threads: str = "", only: str = "", style: str = "full"
) -> tuple[list[Run], list[Row]]:
    """The rows of one CPU and setting that match the pattern `only`, and the runs they are from."""
    if style not in ("full", "means"):
        raise ValueError(f"style must be full or means, got {style!r}")
    runs = []
    for benchmark in of.split(","):
        found = [
            replace(run, rows=rows)
            for run in results.load(results.path_of(results.PUBLISHED, cpu, benchmark))
            if run.isa == isa and threads in ("", str(run.threads))
            if (rows := [row for row in run.rows if re.search(only, row.label)])
        ]
        if not found:
            raise ValueError(f"no row of {benchmark} matches")
        runs += found
    if len({run.threads for run in runs}) > 1:
        raise ValueError("the runs differ in their threads, so give threads=N")
    rows = [row for run in runs for row in run.rows]
    return runs, tables.means(rows) if style == "means" else rows


def _query(text: str) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in shlex.split(text))


def _table(match: re.Match) -> str:
    try:
        query = _query(match[2])
        runs, rows = select(**query)
    except (OSError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"table {match[2]}: {error}") from None
    table = tables.markdown(rows, brief=query.get("style") == "means")
    caption = textwrap.fill(tables.caption(runs), 100, break_on_hyphens=False)
    return f"{match[1]}\n{table}\n\n{caption}\n\n{match[3]}"


def with_tables(text: str) -> str:
    filled, count = TABLE.subn(_table, text)
    if count != len(re.findall("^ *<!-- table", text, re.MULTILINE)):
        raise ValueError("each <!-- table ... --> needs a line of its own, and an <!-- end -->")
    return filled


def generated() -> dict[Path, str]:
    """What each page and the chart should hold."""
    files = {}
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")):
        try:
            files[page] = with_tables(page.read_text("utf-8"))
        except ValueError as error:
            raise ValueError(f"{page}: {error}") from None
    groups: dict[str, list[Row]] = {}
    for title, text in CHART.items():
        runs, rows = select(**_query(text))
        groups[f"{title}. {tables.setting(runs[0])}."] = rows
    return files | {ROOT / "docs/speed.svg": chart.svg(groups)}


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m bench docs", description=__doc__).parse_args(arguments)
    try:
        files = generated()
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    for path, text in files.items():
        if not path.exists() or path.read_text("utf-8") != text:
            write_atomically(path, text)
            print(f"Wrote {path.relative_to(ROOT)}")
