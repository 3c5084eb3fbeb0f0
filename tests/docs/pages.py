"""The project's Markdown pages, and what they hold."""

import re

from support.process import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "tests/data/README.md", *sorted(ROOT.glob("third_party/*.md"))]

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def samples(page, language):
    """Each fenced block in that language, with the number of the line that opens it."""
    text = page.read_text()
    blocks = [block for block in _FENCED.finditer(text) if block[1] == language]
    return [(text.count("\n", 0, block.start()) + 1, block[2]) for block in blocks]


def prose(page):
    return _FENCED.sub("", page.read_text())
