"""The record of the matrix products that a thread ran."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from mixprec import _C


class Product(NamedTuple):
    """One matrix product that ran."""

    kernel: str
    backend: str
    reason: str
    redone: float  # the share of outputs that the guard computed again with FMA


class _Thread(threading.local):
    def __init__(self) -> None:
        self.records: list[list[Product]] = []


_thread = _Thread()


@contextlib.contextmanager
def recording() -> Iterator[list[Product]]:
    """Lists the products that this thread runs. The list is complete once the block has ended."""
    records = _thread.records
    products: list[Product] = []

    def collect(keep_listing: bool) -> None:
        taken = [Product(*trace) for trace in _C.take_traces(keep_listing)]
        for record in records:
            record.extend(taken)

    collect(True)
    records.append(products)
    try:
        yield products
    finally:
        collect(len(records) > 1)
        records.pop()
