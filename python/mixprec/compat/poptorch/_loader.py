"""``poptorch.DataLoader``."""

import enum
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils import data

from mixprec._tools.executor.launch import join_ranks
from mixprec._tools.executor.randomness import draw_seed, forked_rng, seed_rng
from mixprec.compat.poptorch._batches import (
    FlatGroups,
    MicroBatches,
    collate_apart,
    collate_if_whole,
    pooled,
)
from mixprec.compat.poptorch._options import Options, check_options, freeze

# Released pickles name it here. The table of aliases serves only what `import mixprec` loads.
_Combined = FlatGroups


class DataLoaderMode(enum.IntEnum):
    """``num_workers`` is what prefetches. ``AsyncRebatched`` also pools the workers' leftovers."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class DataLoader(data.DataLoader[Any]):
    """Yields what one call takes: ``batch_size`` samples for each of its micro-batches.

    Every rank gets the same batches, since the sampler and the dataset draw random numbers from
    ``seed`` and ``epoch`` alone. If the options have no seed, a loader that shuffles takes one
    from rank 0, so every rank must create it.
    """

    _pool: Any = None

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
        self._drops_last = drop_last
        collate_fn = kwargs.get("collate_fn")
        if batch_sampler is not None:
            groups: data.BatchSampler = FlatGroups(batch_sampler, count, bool(drop_last))
            if collate_fn is not None and count > 1:
                groups = data.BatchSampler(batch_sampler, count, bool(drop_last))
                dataset = MicroBatches(dataset)
                kwargs.update(collate_fn=partial(collate_apart, collate_fn))
            kwargs.update(batch_size=batch_size, batch_sampler=groups)
        elif batch_size is None:  # The dataset's items are whole batches.
            kwargs.update(batch_size=None)
        else:
            self.combinedBatchSize = size = batch_size * count
            kwargs.update(batch_size=size, drop_last=drop_last)
            # Each worker of an iterable dataset ends with a short batch of its own.
            streams = isinstance(dataset, data.IterableDataset) and num_workers > 1
            if streams and self.mode is DataLoaderMode.AsyncRebatched:
                collate_fn = collate_fn or data.default_collate
                self._pool = partial(pooled, collate_fn=collate_fn, size=size, drop_last=drop_last)
                kwargs.update(
                    collate_fn=partial(collate_if_whole, collate_fn, size), drop_last=False
                )
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=persistent_workers,
            **kwargs,
        )
        self.seed, self.epoch = getattr(options, "random_seed", None), 0
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        in_order = isinstance(getattr(sampler, "sampler", sampler), data.SequentialSampler)
        if self.seed is None and not in_order:
            self.seed = join_ranks().all_gather(draw_seed())[0]
        freeze(options)

    def __len__(self) -> int:
        if self._pool and self._drops_last:
            return len(self.dataset) // self.batch_size  # type: ignore[arg-type, operator]
        return super().__len__()

    def __iter__(self) -> Any:
        self.epoch += 1
        batches = super().__iter__() if self.seed is None else self._seeded_batches(self.epoch - 1)
        return self._pool(batches) if self._pool else batches

    def _seeded_batches(self, epoch: int) -> Iterator[Any]:
        with forked_rng():
            seed_rng(self.seed, "epoch", epoch)
            batches, end = super().__iter__(), object()
        for position in itertools.count():
            with forked_rng():
                seed_rng(self.seed, "batch", epoch, position)
                batch = next(batches, end)
            if batch is end:
                return
            yield batch
