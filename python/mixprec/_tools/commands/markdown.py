"""Markdown tables, printed a row at a time so that a long run shows progress."""

from mixprec._tools.commands.timing import Comparison


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row("---", *["---:"] * (len(columns) - 1))


def format_speedup(comparison: Comparison) -> str:
    lower, upper = comparison.spread
    return f"{comparison.speedup:.2f}x ({lower:.2f}-{upper:.2f})"
