"""A data loader that gives every rank the same batches."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from mixprec._tools.executor.randomness import borrowed_generator, draw_seed, start_stream
from mixprec._tools.executor.ranks import Ranks


class SharedLoader(data.DataLoader[Any]):
    """Its sampler and its dataset draw from a stream of their own, in place of torch's.

    ``epoch`` counts the passes begun, and with the seed it fixes the next one. Without a
    ``seed``, a loader that shuffles takes one from rank 0, so every rank must create it.
    """

    def __init__(self, dataset: Any, *, seed: int | None, **options: Any) -> None:
        super().__init__(dataset, **options)
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        sampler = getattr(sampler, "sampler", sampler)
        if seed is None and not isinstance(sampler, data.SequentialSampler):
            seed = Ranks().gather(draw_seed())[0]
        self.seed = seed
        self.epoch = 0

    def __iter__(self) -> Any:
        self.epoch += 1
        return super().__iter__() if self.seed is None else self._batches(self.epoch - 1)

    def _batches(self, epoch: int) -> Iterator[Any]:
        with borrowed_generator():
            start_stream(self.seed, "epoch", epoch)
            batches = super().__iter__()
        position, end = 0, object()
        while True:
            with borrowed_generator():
                start_stream(self.seed, "batch", epoch, position)
                batch = next(batches, end)
            if batch is end:
                return
            yield batch
            position += 1
