"""The README's chart. It is plain SVG, so the same data always gives the same bytes."""

from html import escape

from bench.results import Row
from bench.tables import BEST_STOCK, STOCK_BF16, STOCK_FP32, with_best_stock

WIDTH, LABELS, BARS, LINE = 860, 400, 290, 18
BLUE, RED = "#1f6fb5", "#c8452d"
ALTERNATIVES = (STOCK_FP32, *STOCK_BF16, "onnxruntime", "openvino", "llama.cpp", "llama.cpp-q4_0")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13}"{style}>{escape(text)}</text>'


def _closest(row: Row) -> tuple[float, str]:
    """The speed-up over the fastest alternative, and its name."""
    if BEST_STOCK not in with_best_stock(row).against:
        raise ValueError(f"the chart needs stock fp32 and bf16 for {row.label}")
    return min((x.ratio, peer) for peer, x in row.against.items() if peer in ALTERNATIVES)


def _row(row: Row, y: float, unit: float) -> list[str]:
    ratio, peer = _closest(row)
    size = f'width="{ratio * unit:.1f}" height="14"'
    return [
        _text(LABELS - 8, y, row.label.removesuffix("-compiled"), ' text-anchor="end"'),
        f'<rect x="{LABELS}" y="{y + 2}" {size} fill="{BLUE if ratio >= 1 else RED}"/>',
        _text(LABELS + max(ratio, 1) * unit + 6, y, f"{ratio:.2f}x {peer.replace('-', ' ')}"),
    ]


def svg(groups: dict[str, list[Row]]) -> str:
    """A bar for each row, against the fastest of the alternatives that were timed."""
    unit = BARS / max(1, *(_closest(row)[0] for rows in groups.values() for row in rows))
    parts, y = [], -LINE
    for title, rows in groups.items():
        y += LINE + 6
        parts.append(_text(10, y, title, ' font-weight="bold"'))
        for row in rows:
            y += LINE
            parts += _row(row, y, unit)
    parts.append(f'<path d="M{LABELS + unit:.1f} {LINE + 6}V{y + LINE}" stroke="black"/>')
    parts.append(_text(LABELS + unit, y + LINE, "1x", ' text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + 2 * LINE}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
