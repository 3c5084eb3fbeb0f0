"""Relative links lead to a file, and to a heading in it."""

import re

import pytest

from docs.pages import MANUAL, PAGES, name_of, prose


def links(page):
    """The file and the anchor of each relative link or image."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r'(?:\]\(|(?:src|href)=")([^)"\s]+)', text):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_every_page_is_linked_from_another():
    linked = {path for page in MANUAL for path, _ in links(page) if path != page}
    assert not set(MANUAL[1:]) - linked
