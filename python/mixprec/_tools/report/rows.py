"""What ``report`` returns, and how it prints."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mixprec._core.recipes import Recipe
from mixprec._tools.report.op_log import CURRENT_SCALING, NonFinite

STOCK = "stock"


@dataclass
class Row:
    """One layer. The fields from ``calls`` on are measured, so they need example inputs."""

    name: str
    layer: str
    parameter_bytes: int
    precision: str = STOCK
    recipe: Recipe | None = None
    skipped: str | None = None
    note: str | None = None
    calls: int = 0
    kernel: str | None = None
    backend: str | None = None
    reason: str | None = None
    redone: float | None = None
    saved_input_bytes: int | None = None
    error: float | None = None


@dataclass
class Left:
    """A matrix weight that is not in low precision. ``layer`` names the module that holds it."""

    name: str
    layer: str
    bytes: int
    reason: str


@dataclass
class Op:
    """The calls of one operator in one precision."""

    name: str
    precision: str
    calls: int
    kernel: str | None
    note: str | None


class Ops(list[Op]):
    """Operators in the order of their first call. They print as a table."""

    def __repr__(self) -> str:
        rows = [(x.name, x.precision, str(x.calls), x.kernel or "-", x.note or "") for x in self]
        return "\n".join(_table([("op", "precision", "calls", "kernel", "note"), *rows]))


@dataclass(repr=False)
class Report:
    """The rows of a model's layers. It prints as a table, and is indexed by layer name."""

    rows: list[Row] = field(default_factory=list)
    ops: Ops = field(default_factory=Ops)
    first_non_finite: NonFinite | None = None
    # The share of the bytes of all matrix weights that is in low precision, and the other ones.
    coverage: float = 0.0
    left: list[Left] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        lines = _table([_HEADINGS, *map(_cells, self.rows)])
        low = sum(row.precision != STOCK for row in self.rows)
        explained = {row.name for row in self.rows if row.precision == STOCK}
        left = [(x.name, f"{x.bytes:,}", x.reason) for x in self.left if x.layer not in explained]
        if left:
            lines += _table([("weight left as it is", "bytes", "why"), *left])
        # Rounded down, so that 100% means all.
        lines.append(
            f"{low} of {len(self.rows)} layers in low precision, "
            f"with {int(100 * self.coverage)}% of the bytes of all matrix weights"
        )
        if unscaled := [op.name for op in self.ops if op.note == CURRENT_SCALING]:
            lines.append(f"unconverted calls of {distinct(unscaled)} use {CURRENT_SCALING}")
        if self.first_non_finite is not None:
            lines.append(str(self.first_non_finite))
        return "\n".join(lines)


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


_HEADINGS = (
    "layer",
    "type",
    "precision",
    "kernel",
    "parameter bytes",
    "saved input bytes",
    "error",
    "why",
)


def _cells(row: Row) -> tuple[str, ...]:
    precision = row.precision
    if row.recipe is not None:
        precision += f" {row.recipe.fp8_format.value} {type(row.recipe).__name__}"
    remarks = (
        row.skipped and f"skipped: {row.skipped}",
        row.note,
        row.reason,
        f"{row.redone:.1%} redone with FMA" if row.redone else None,
    )
    return (
        row.name or "(model)",
        row.layer,
        precision,
        row.kernel or "-",
        f"{row.parameter_bytes:,}",
        "-" if row.saved_input_bytes is None else f"{row.saved_input_bytes:,}",
        "-" if row.error is None else f"{row.error:.1e}",
        "; ".join(filter(None, remarks)),
    )


def distinct(values: list[str]) -> str:
    return ", ".join(dict.fromkeys(values))
