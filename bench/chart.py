"""The README's chart. It is plain SVG, so the same data always gives the same bytes."""

from html import escape

from bench.results import Row
from bench.tables import BEST_STOCK, STOCK_FP32

WIDTH, LABELS, BARS, LINE = 800, 410, 330, 18
GREY, BLUE, RED = "#c4c9d0", "#1f6fb5", "#c8452d"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13}"{style}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y + 2}" width="{width:.1f}" height="14" fill="{colour}"/>'


def _row(row: Row, y: float, unit: float) -> list[str]:
    stock = {peer: speedup.ratio for peer, speedup in row.against.items() if "stock" in peer}
    fp32, least = stock.get(STOCK_FP32), min(stock.values())
    parts = [_text(LABELS - 60, y, row.label, ' text-anchor="end"')]
    if fp32 and (BEST_STOCK not in stock or f"{fp32:.2f}" != f"{least:.2f}"):
        parts.append(_bar(LABELS, y, fp32 * unit, GREY))
        parts.append(_text(LABELS + fp32 * unit + 6, y, f"{fp32:.2f}x", ' fill="#666"'))
    # A loss to one form of stock is a loss to the best, even if the other was not timed.
    if BEST_STOCK in stock or least < 1:
        text = f"{'' if BEST_STOCK in stock else '≤'}{least:.2f}x"
        parts.append(_bar(LABELS, y, least * unit, BLUE if least >= 1 else RED))
        parts.append(_text(LABELS - 6, y, text, ' text-anchor="end" font-weight="bold"'))
    return parts


def svg(groups: dict[str, list[Row]]) -> str:
    """For each CPU's rows, a bar against best stock, in front of one against stock fp32."""
    fp32 = (row.against.get(STOCK_FP32) for rows in groups.values() for row in rows)
    unit = BARS / max(speedup.ratio for speedup in fp32 if speedup)
    legend = [
        (10, 6, BLUE, "Speed-up over best stock, the faster of stock fp32 and stock bf16"),
        (520, 6, RED, "Slower than best stock"),
        (
            10,
            26,
            GREY,
            "Speed-up over stock fp32. Where it stands alone, stock bf16 was not timed.",
        ),
    ]
    parts = [_bar(x, y, 14, colour) + _text(x + 20, y, text) for x, y, colour, text in legend]
    y = 26
    for title, rows in groups.items():
        y += LINE + 6
        parts.append(_text(10, y, title, ' font-weight="bold"'))
        for row in rows:
            y += LINE
            parts += _row(row, y, unit)
    parts.append(f'<path d="M{LABELS + unit:.1f} {3 * LINE + 14}V{y + LINE}" stroke="black"/>')
    parts.append(_text(LABELS + unit, y + LINE, "1x", ' text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + 2 * LINE}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
