"""What ``report`` returns, and how it prints."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mixprec._core.recipes import AnyRecipe, Int8Recipe
from mixprec._core.repeats import group_repeats
from mixprec._tools.layout import Notes, paragraphs, size, table
from mixprec._tools.report.op_log import CURRENT_SCALING, NonFinite

STOCK = "stock"
_HEADINGS = ("layer", "count", "type", "precision", "size", "saved", "redone", "error", "notes")
_WORST_SHOWN = 5
# Each layer has its own, which would keep calibrated layers from being grouped.
_STATIC_SCALE = re.compile(r"(?<=static input scale) [^;]*")


@dataclass
class Row:
    """One layer. The fields from ``calls`` on are measured, so they need example inputs."""

    name: str
    layer: str
    parameter_bytes: int
    precision: str = STOCK
    recipe: AnyRecipe | None = None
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


@dataclass
class Share:
    """The steps of a compiled model that have one name, and their share of its graphs' time."""

    name: str
    calls: int
    share: float
    reason: str | None  # why they run in stock, or None if they are fused


class Ops(list[Op]):
    """Operators in the order of their first call. They print as a table."""

    def __repr__(self) -> str:
        notes = Notes()
        rows = [
            (x.name, x.precision, str(x.calls), x.kernel or "-", notes.cite(x.note)) for x in self
        ]
        lines = table(("op", "precision", "calls", "kernel", "notes"), rows) + notes.lines()
        return "\n".join(lines) or "no operators were measured"


@dataclass(repr=False)
class Report:
    """The rows of a model's layers. It prints as a table, and is indexed by layer name."""

    rows: list[Row] = field(default_factory=list)
    ops: Ops = field(default_factory=Ops)
    first_non_finite: NonFinite | None = None
    # The share of the bytes of all matrix weights that is in low precision, and the other ones.
    coverage: float = 0.0
    left: list[Left] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 had none of these.
        vars(self).update({"coverage": math.nan, "left": [], "shares": []} | state)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        notes = Notes()
        sections = [
            self._layers(notes),
            self._weights_left(notes),
            self._shares(notes),
            notes.lines(),
        ]
        sections += [self._summary(), self._worst()]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _layers(self, notes: Notes) -> list[str]:
        groups = _grouped(self.rows, lambda x: (x.layer, x.precision, x.recipe, _remarks(x)))
        return table(_HEADINGS, [_cells(name, rows, notes) for name, rows in groups])

    def _weights_left(self, notes: Notes) -> list[str]:
        explained = {row.name for row in self.rows if row.precision == STOCK}
        left = [x for x in self.left if x.layer not in explained]
        rows = [
            (name, _count(same), size(sum(x.bytes for x in same)), notes.cite(same[0].reason))
            for name, same in _grouped(left, lambda x: x.reason)
        ]
        return table(("weight left as it is", "count", "size", "notes"), rows)

    def _shares(self, notes: Notes) -> list[str]:
        rows = [
            (
                x.name,
                str(x.calls),
                f"{x.share:.1%}",
                notes.cite(x.reason and f"in stock: {x.reason}"),
            )
            for x in self.shares
        ]
        return table(("compiled step", "calls", "time", "notes"), rows)

    def _summary(self) -> list[str]:
        low = sum(row.precision != STOCK for row in self.rows)
        lines = [f"{low} of {len(self.rows)} layers in low precision"]
        if self.coverage > 0 or self.left:  # Rounded down, so that 100% means all.
            lines[0] += f", with {int(100 * self.coverage)}% of the bytes of all matrix weights"
        if low and not self.ops:
            lines.append("give example inputs to measure each layer's error")
        if unscaled := [op.name for op in self.ops if op.note == CURRENT_SCALING]:
            lines.append(f"unconverted calls of {distinct(unscaled)} use {CURRENT_SCALING}")
        return paragraphs(lines)

    def _worst(self) -> list[str]:
        worst = [(x.name or "(model)", _error([x])) for x in _worst_first(self.rows)[:_WORST_SHOWN]]
        lines = table(("layers with the worst error", "error"), worst)
        # A NaN spreads to all later layers, so the last word is where it began.
        return lines + paragraphs([str(self.first_non_finite)] if self.first_non_finite else [])


_Line = TypeVar("_Line", Row, Left)


def _grouped(items: list[_Line], key: Callable[[_Line], Hashable]) -> list[tuple[str, list[_Line]]]:
    """Only three or more make a group: two are as easy to read under their own names."""
    groups = {id(same[0]): (name, same) for name, same in group_repeats(items, key) if same[2:]}
    members = {id(x) for _, same in groups.values() for x in same[1:]}
    return [groups.get(id(x), (x.name, [x])) for x in items if id(x) not in members]


def _describe(recipe: AnyRecipe) -> str | None:
    if isinstance(recipe, Int8Recipe):
        return ", ".join(name for name, is_set in vars(recipe).items() if is_set) or None
    return f"{recipe.fp8_format.value} {type(recipe).__name__}"


def _remarks(row: Row) -> tuple[str | None, ...]:
    return (
        _describe(row.recipe) if row.recipe else None,
        row.skipped and f"skipped: {row.skipped}",
        row.note and _STATIC_SCALE.sub("", row.note),
        row.kernel and f"kernel {row.kernel}: {row.reason}",
    )


def _cells(name: str, rows: list[Row], notes: Notes) -> tuple[str, ...]:
    first, redone = rows[0], max(row.redone or 0 for row in rows)
    saved = [row.saved_input_bytes for row in rows if row.saved_input_bytes is not None]
    return (
        name or "(model)",
        _count(rows),
        first.layer,
        first.precision,
        size(sum(row.parameter_bytes for row in rows)),
        size(sum(saved)) if saved else "-",
        f"{redone:.1%}" if redone else "-",
        _error(rows),
        notes.cite(*_remarks(first)),
    )


def _count(group: list[_Line]) -> str:
    return str(len(group)) if group[1:] else ""


def _worst_first(rows: list[Row]) -> list[Row]:
    """Those with a measured error. NaN is worse than any number."""

    def badness(row: Row) -> tuple[bool, float]:
        assert row.error is not None
        return (True, 0) if math.isnan(row.error) else (False, row.error)

    return sorted((row for row in rows if row.error is not None), key=badness, reverse=True)


def _error(rows: list[Row]) -> str:
    return next((f"{row.error:.1e}" for row in _worst_first(rows)), "-")


def distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
