"""Making a call's batch out of smaller ones."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import data

Collate = Callable[[list[Any]], Any]


class UnjoinableError(ValueError):
    """The batches differ in more than their number of rows."""


class FlatGroups(data.BatchSampler):
    """Groups of a batch sampler's micro-batches, each as one list of indices."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_count" in state:  # from version 1
            super().__init__(state["_micro_batches"], state["_count"], drop_last=True)
        else:
            vars(self).update(state)

    def __iter__(self) -> Iterator[list[int]]:
        groups: Iterator[Any] = super().__iter__()
        return ([index for part in group for index in part] for group in groups)


class MicroBatches:
    """Stands in for a dataset, and fetches groups of indices so that their ends are known."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_mp_dataset"] = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mp_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._mp_dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return MicroBatches, (self._mp_dataset,)

    def __len__(self) -> int:
        return len(self._mp_dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._mp_dataset[index]

    def __getitems__(self, groups: list[Any]) -> list[Any]:
        fetch = getattr(self._mp_dataset, "__getitems__", None)
        return [fetch(group) if fetch else [self[index] for index in group] for group in groups]


def collate_apart(collate_fn: Collate, parts: list[Any]) -> Any:
    batches = list(map(collate_fn, parts))
    try:
        return _map_columns(_concatenated, batches) if batches[1:] else batches[0]
    except UnjoinableError:  # It pads to the longest sample, say, and so must see them all.
        return collate_fn([sample for samples in parts for sample in samples])


class _Leftovers(list[Any]):
    """The samples with which a worker ends."""


def collate_if_whole(collate_fn: Collate, size: int, samples: list[Any]) -> Any:
    return collate_fn(samples) if len(samples) == size else _Leftovers(samples)


def pooled(
    batches: Iterable[Any], collate_fn: Collate, size: int, drop_last: bool
) -> Iterator[Any]:
    pool: list[Any] = []
    for batch in batches:
        if not isinstance(batch, _Leftovers):
            yield batch
        elif len(pool := pool + batch) >= size:
            yield collate_fn(pool[:size])
            del pool[:size]
    if pool and not drop_last:
        yield collate_fn(pool)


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


def _concatenated(columns: list[Any]) -> Any:
    first = columns[0]
    if isinstance(first, (list, tuple)):
        return type(first)(itertools.chain(*columns))
    if not isinstance(first, (Tensor, numpy.ndarray)) or not first.ndim:
        raise UnjoinableError(f"a batch holds a {type(first).__name__} without rows to join")
    if len(shapes := {tuple(column.shape[1:]) for column in columns}) > 1:
        raise UnjoinableError(f"batches with rows of shapes {sorted(shapes)} cannot be joined")
    return torch.cat(columns) if isinstance(first, Tensor) else numpy.concatenate(columns)
