"""Tables and notes that fit a terminal. Text that is too long is wrapped, never cut off."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

WIDTH = 120
_GAP = "  "
_NUMBER = re.compile(r"nan|inf|[0-9.e+-]*(%|x| m?s| [kMGT]?B)?")
# Each matches up to the last place of its kind at which a line may end. The best comes first.
_BREAKS = [re.compile(f".{{3,}}{place}") for place in (" ", r"\.(?=\w|{)", "[,_]", "(?=[A-Z])")]


class Notes:
    """Numbers each remark, so that a table says it once however many rows share it."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def cite(self, *remarks: str | None) -> str:
        numbers = [self._numbers.setdefault(x, len(self._numbers) + 1) for x in remarks if x]
        return " ".join(f"[{number}]" for number in numbers)

    def lines(self) -> list[str]:
        return paragraphs(f"[{number}] {remark}" for remark, number in self._numbers.items())


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns without a value are left out. Those of numbers, but the first, align right."""
    columns = [x for x in zip(headings, *rows, strict=True) if set(x[1:]) - {"", "-"}]
    widths = [max(map(_width, column)) for column in columns]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    aligners = [
        str.rjust if place and all(map(_NUMBER.fullmatch, column[1:])) else _ljust
        for place, column in enumerate(columns)
    ]
    return [
        _GAP.join(align(x, n) for align, x, n in zip(aligners, line, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
        for line in itertools.zip_longest(*map(_wrapped, row, widths), fillvalue="")
    ]


def paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in _wrapped(text, WIDTH)]


def size(count: float) -> str:
    """A number of bytes, such as ``1.3 MB``."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 999.95 and units[1:]:
        count, units = count / 1000, units[1:]
    return f"{count:.{0 if units[0] == 'B' else 1}f} {units[0]}"


def _width(text: str) -> int:
    """In a terminal's columns, of which a Chinese character or an emoji takes two."""
    return sum(2 if unicodedata.east_asian_width(x) in ("W", "F") else 1 for x in text)


def _ljust(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _wrapped(text: str, width: int) -> list[str]:
    """Lines after the first are indented."""
    lines, text = [], " ".join(text.split())
    while _width(text) > width:
        room = sum(used <= width for used in itertools.accumulate(map(_width, text[:width])))
        fitting = (pattern.match(text, 0, room) for pattern in _BREAKS)
        end = next((match.end() for match in fitting if match), room)
        lines.append(text[:end].rstrip())
        text = _GAP + text[end:].lstrip()
    return [*lines, text]
