"""Grouping qualified names that differ only in the numbers of repeated blocks."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar

# The numbers in `layers.3`, `layers.3.fc` and `block3.fc`.
_INDEX = re.compile(r"((?<![0-9])(?:0|[1-9][0-9]*)(?=\.)|(?<![^.])(?:0|[1-9][0-9]*)$)")
# Also that in `dense3`. Up to three such siblings, like `w1` to `w3`, usually differ in role.
_ANY_INDEX = re.compile(r"((?<![0-9])(?:0|[1-9][0-9]*)(?=\.|$))")
_MOST_ROLES = 3


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Item = TypeVar("_Item", bound=_Named)


def group_repeats(
    items: Sequence[_Item], key: Callable[[_Item], Hashable] = lambda _: None
) -> list[tuple[str, list[_Item]]]:
    """Groups of items with equal keys, in their order, under names like ``layers.{0-3,7}.fc``.

    A group's name expands to exactly the names of its items.
    """
    siblings = Counter(item.name.rstrip(string.digits) for item in items)

    def split(name: str) -> list[str]:
        """The parts alternate between text and an index."""
        has_many = siblings[name.rstrip(string.digits)] > _MOST_ROLES
        return (_ANY_INDEX if has_many else _INDEX).split(name)

    groups = [(split(item.name), [place]) for place, item in enumerate(items)]
    most_parts = max((len(parts) for parts, _ in groups), default=0)
    for at in reversed(range(1, most_parts, 2)):
        alike: dict[Hashable, list[tuple[list[str], list[int]]]] = {}
        for parts, places in groups:
            rest = key(items[places[0]]), len(parts), *parts[:at], *parts[at + 1 :]
            alike.setdefault(rest, []).append((parts, places))
        groups = []
        for members in alike.values():
            parts = members[0][0]
            if at < len(parts):
                parts[at] = _index_set(sorted(int(other[at]) for other, _ in members))
            groups.append((parts, sorted(place for _, places in members for place in places)))
    return [("".join(parts), [items[place] for place in places]) for parts, places in groups]


def _index_set(indices: list[int]) -> str:
    """``7``, ``{0-3,7}`` or ``{0,2,...,30}``."""
    if len(indices) == 1:
        return str(indices[0])
    steps = {second - first for first, second in itertools.pairwise(indices)}
    if len(indices) > 4 and len(steps) == 1 and steps != {1}:
        return f"{{{indices[0]},{indices[1]},...,{indices[-1]}}}"
    present = set(indices)
    starts = [index for index in indices if index - 1 not in present]
    ends = [index for index in indices if index + 1 not in present]
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"{{{','.join(spans)}}}"
