"""Tells quickly whether many attributes and entries still are the objects that they were."""

import itertools
import sys
from typing import Any

from mixprec import _C

_ABSENT = object()


class Watch:
    """It keeps alive all that it watches. Additions count from the next `commit`."""

    def __init__(self) -> None:
        self._entries: dict[Any, tuple[Any, ...]] = {}
        self._owners: dict[Any, tuple[Any, ...]] = {}
        self._lookups: dict[Any, tuple[Any, ...]] = {}
        self._committed: tuple[tuple[Any, ...], ...] = (), (), ()

    def entry(self, table: dict[str, Any], key: str) -> None:
        """It may be absent, and must then stay so."""
        value = table.get(key, _ABSENT)
        self._entries[id(table), key, id(value)] = table, sys.intern(key), value

    def empty(self, table: dict[Any, Any]) -> None:
        self._entries[id(table), "", 0] = table, None, None

    def attributes(self, owner: Any, *names: str) -> None:
        """With the owner's class."""
        facts = owner, type(owner), owner.__dict__
        self._owners[tuple(map(id, facts))] = facts
        for name in names:
            if name != "__class__":
                self.entry(owner.__dict__, name)

    def lookup(self, owner: Any, name: str) -> None:
        """For an attribute that lies in no plain ``__dict__``, as a class's or a function's."""
        value = getattr(owner, name)
        self._lookups[id(owner), name, id(value)] = owner, sys.intern(name), value

    def commit(self) -> None:
        flat = itertools.chain.from_iterable
        by_table = (self._entries[key] for key in sorted(self._entries))
        tables = by_table, self._owners.values(), self._lookups.values()
        self._committed = tuple(tuple(flat(table)) for table in tables)

    def holds(self) -> bool:
        entries, owners, lookups = self._committed
        return (
            _C.entries_hold(entries, _ABSENT)
            and _C.owners_hold(owners)
            and _C.lookups_hold(lookups)
        )
