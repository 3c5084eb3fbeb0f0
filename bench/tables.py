"""Markdown tables of rows."""

import re
import statistics
from dataclasses import replace

from bench.results import Row, Run, Speedup

STOCK_FP32 = "stock-fp32"
STOCK_BF16 = ("stock-bf16", "stock-autocast")
BEST_STOCK = "best stock"


def with_best_stock(row: Row) -> Row:
    """Best stock is the form that we gain least against, once fp32 and bf16 were both timed."""
    bf16 = [row.against[peer].ratio for peer in STOCK_BF16 if peer in row.against]
    if not bf16 or STOCK_FP32 not in row.against:
        return row
    best = Speedup(min(row.against[STOCK_FP32].ratio, *bf16))
    return replace(row, against={BEST_STOCK: best} | row.against)


def means(rows: list[Row]) -> list[Row]:
    """A row for each work and precision, with geometric means over its shapes."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in map(with_best_stock, rows):
        groups.setdefault((row.work, row.ours), []).append(row)

    def mean(group: list[Row]) -> Row:
        first, against = group[0], {}
        for peer in first.against:
            if all(peer in row.against for row in group):
                ratios = [row.against[peer].ratio for row in group]
                against[peer] = Speedup(statistics.geometric_mean(ratios), least=min(ratios))
        return Row(first.work, f"{len(group)} shapes", first.ours, against=against)

    return [mean(group) if len(group) > 1 else group[0] for group in groups.values()]


def _speedup_cell(row: Row, peer: str, spread: bool) -> str:
    if peer not in row.against:
        return "not measured" if peer == BEST_STOCK else ""
    speedup = row.against[peer]
    text = f"{speedup.ratio:.2f}x" if speedup.ratio < 10 else f"{speedup.ratio:.3g}x"
    text = f"**{text}**" if peer == BEST_STOCK else text
    if speedup.quartiles and spread:
        return text + " ({:.2f}-{:.2f})".format(*speedup.quartiles)
    return text + (f", least {speedup.least:.2f}x" if speedup.least else "")


def _value_cells(rows: list[Row], title: str) -> list[str]:
    values = [row.values.get(title, "") for row in rows]
    decimals = max((len(str(v).partition(".")[2]) for v in values if type(v) is float), default=0)
    return [f"{value:.{decimals}f}" if type(value) is float else str(value) for value in values]


def markdown(rows: list[Row], brief: bool = False) -> str:
    """A brief table gives no times, and quartiles only against stock fp32 and best stock."""
    rows = list(map(with_best_stock, rows))
    columns = {
        "Work": [", ".join(filter(None, (row.work, row.shape))) for row in rows],
        "Ours": [row.ours for row in rows],
        "ms": [f"{row.seconds * 1e3:.4g}" if row.seconds and not brief else "" for row in rows],
    }
    if peers := [peer for row in rows for peer in row.against]:
        stock = [peer for peer in (STOCK_FP32, *STOCK_BF16) if peer in peers]
        for peer in dict.fromkeys([BEST_STOCK, *stock, *peers]):
            spread = not brief or peer in (STOCK_FP32, BEST_STOCK)
            title = peer.replace("stock-", "stock ")
            columns[f"Against {title}"] = [_speedup_cell(row, peer, spread) for row in rows]
    for title in dict.fromkeys(title for row in rows for title in row.values):
        columns[title] = _value_cells(rows, title)
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    lines = [
        "| " + " | ".join(line) + " |" for line in (columns, *zip(*columns.values(), strict=True))
    ]
    rule = "".join("|---" if title in ("Work", "Ours") else "|---:" for title in columns) + "|"
    return "\n".join([lines[0], rule, *lines[1:]])


def setting(run: Run) -> str:
    isa = run.backend if run.isa == "native" else f"both sides held to {run.isa.upper()}"
    threads = run.threads and f"{run.threads} thread{'s' * (run.threads > 1)}"
    return ", ".join(filter(None, (run.cpu, isa, threads)))


def caption(runs: list[Run]) -> str:
    """Where a table's rows came from."""
    settings = [setting(run) + (f", torch {run.torch}." if run.torch else ".") for run in runs]
    sources = [
        "Transcribed from printed output." if run.transcribed_from else f"`{run.command}`."
        for run in runs
    ]
    return " ".join([*dict.fromkeys([*settings, *sources]), *notes(runs)])


def notes(runs: list[Run]) -> list[str]:
    """Each sentence of the runs' notes, once."""
    text = " ".join(run.note for run in runs if run.note)
    return list(dict.fromkeys(re.split(r"(?<=\.) ", text))) if text else []
