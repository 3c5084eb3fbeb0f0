"""``poptorch.DataLoader``."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any

from mixprec._executor import SharedLoader

from ._options import Options, check_options, freeze


class DataLoaderMode(enum.IntEnum):
    """All three load in the same way. ``num_workers`` is what prefetches."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class DataLoader(SharedLoader):
    """Yields what one call takes: ``batch_size`` samples for each of its micro-batches."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        check_options(options)
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise ValueError(f"batch_size must be a positive integer or None, got {batch_size!r}")
        count = options.device_iterations * options.replication_factor
        count *= options.Training.gradient_accumulation
        self.options = options
        self.mode = DataLoaderMode(mode)
        self.combinedBatchSize = None
        if batch_sampler is not None:
            kwargs.update(batch_size=batch_size, batch_sampler=_Combined(batch_sampler, count))
        elif batch_size is None:  # The dataset's items are whole batches.
            kwargs.update(batch_size=None)
        else:
            self.combinedBatchSize = batch_size * count
            kwargs.update(batch_size=self.combinedBatchSize, drop_last=drop_last)
        super().__init__(
            dataset,
            seed=getattr(options, "random_seed", None),
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )
        freeze(options)


class _Combined:
    """Joins a batch sampler's micro-batches into whole calls."""

    def __init__(self, micro_batches: Any, count: int) -> None:
        self._micro_batches, self._count = micro_batches, count

    def __len__(self) -> int:
        return len(self._micro_batches) // self._count

    def __iter__(self) -> Iterator[list[Any]]:
        parts: Iterator[Iterable[Any]] = iter(self._micro_batches)
        for group in zip(*[parts] * self._count, strict=False):
            yield [index for part in group for index in part]
