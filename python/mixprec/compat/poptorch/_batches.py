"""Making a call's batch out of smaller ones."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import data


class UnjoinableError(ValueError):
    """The batches differ in more than their number of rows."""


class FlatGroups(data.BatchSampler):
    """Groups of a batch sampler's micro-batches, each as one list of indices."""

    def __iter__(self) -> Iterator[list[int]]:
        groups: Iterator[Any] = super().__iter__()
        return ([index for part in group for index in part] for group in groups)


class MicroBatches(data.Dataset[list[Any]]):
    """Takes a micro-batch's indices, so that ``collate`` learns where each one ends."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Iterable[Any]) -> list[Any]:
        return [self.dataset[index] for index in indices]

    def collate(self, parts: list[list[Any]]) -> Any:
        try:
            return _join([self._collate_fn(samples) for samples in parts])
        except UnjoinableError:  # It pads to the longest sample, say, and so must see them all.
            return self._collate_fn([sample for samples in parts for sample in samples])


def rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same rows in the same order, ``size`` at a time."""
    pending, rows = [], 0
    for batch in batches:
        pending.append(batch)
        rows += _count_rows(batch)
        while rows >= size:
            whole, rows = _join(pending), rows - size
            pending = [_cut(whole, slice(size, None))] if rows else []
            yield _cut(whole, slice(size)) if rows else whole
    if rows and not drop_last:
        yield _join(pending)


def _map_columns(function: Callable[[list[Any]], Any], batches: list[Any]) -> Any:
    """A column is an array, or the list in which torch collates strings."""
    first = batches[0]
    kind: Any = type(first)
    if isinstance(first, Mapping):
        return kind({key: _map_columns(function, [b[key] for b in batches]) for key in first})
    if not isinstance(first, (list, tuple)) or all(isinstance(x, (str, bytes)) for x in first):
        return function(batches)
    if any(len(batch) != len(first) for batch in batches):
        raise UnjoinableError("batches with different numbers of fields cannot be joined")
    fields = [_map_columns(function, list(parts)) for parts in zip(*batches, strict=True)]
    return kind(*fields) if hasattr(first, "_fields") else kind(fields)


def _rows_of(column: Any) -> int:
    if not isinstance(column, (list, tuple)) and not getattr(column, "ndim", 0):
        raise UnjoinableError(f"a batch holds a {type(column).__name__} without rows to join")
    return len(column)


def _count_rows(batch: Any) -> int:
    counts: set[int] = set()
    _map_columns(lambda columns: counts.add(_rows_of(columns[0])), [batch])
    if len(counts) != 1:
        raise UnjoinableError(f"a batch's fields must have one length, got {sorted(counts)}")
    return counts.pop()


def _cut(batch: Any, rows: slice) -> Any:
    return _map_columns(lambda columns: columns[0][rows], [batch])


def _join(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else _map_columns(_concatenated, batches)


def _concatenated(columns: list[Any]) -> Any:
    first = columns[0]
    _rows_of(first)
    if isinstance(first, (list, tuple)):
        return type(first)(itertools.chain(*columns))
    if len(shapes := {tuple(column.shape[1:]) for column in columns}) > 1:
        raise UnjoinableError(f"batches with rows of shapes {sorted(shapes)} cannot be joined")
    return torch.cat(columns) if isinstance(first, Tensor) else numpy.concatenate(columns)
