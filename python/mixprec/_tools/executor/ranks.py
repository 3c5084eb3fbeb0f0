"""The processes that share an executor's replicas, and the few ways in which they talk."""

import atexit
import contextlib
import datetime
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixprec._tools.executor import wire

DEFAULT_TIMEOUT = 600.0
# Every exchange opens with a message of this size, because gloo ends the process if sizes differ.
_OPENING_BYTES = 2048
_LENGTH_BYTES = 16

# For each default group, our own groups by timeout. The user's collectives never meet ours.
_groups: weakref.WeakKeyDictionary[Any, dict[float, Any]] = weakref.WeakKeyDictionary()


def count_ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if launched else 1


class Ranks:
    """All processes of the launch, or with ``alone`` just this one."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, alone: bool = False) -> None:
        self.count = 1 if alone else count_ranks()
        self.own = 0
        self.group: Any = None
        self._timeout = timeout
        if self.count > 1:
            with self._talking():
                self.group = _join(timeout)
            self.own = dist.get_rank()

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        """Each rank's value. If any rank brings an error instead, all of them raise."""
        if self.count == 1:
            if error is not None:
                raise error
            return [value]
        if error is None:
            try:
                message = wire.encode((value, None))
            except Exception as unsendable:
                error = unsendable
        if error is not None:
            message = wire.encode((None, f"{type(error).__name__}: {error}"))
        values, failures = zip(*map(wire.decode, self._gather_bytes(message)), strict=True)
        if error is not None:
            raise error
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise RuntimeError(f"rank {rank} of {self.count} failed with {failure}")
        return list(values)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self.count == 1:
            return value
        message = wire.encode(value) if self.own == 0 else None
        size = self.gather(None if message is None else len(message))[0]
        if message is None:
            message = torch.empty(size, dtype=torch.uint8)
        with self._talking():
            dist.broadcast(message, 0, self.group)
        return value if self.own == 0 else wire.decode(message)

    def add_up(self, values: Tensor) -> None:
        with self._talking():
            dist.all_reduce(values, group=self.group)

    def _gather_bytes(self, message: Tensor) -> list[Tensor]:
        framed = torch.cat([torch.tensor([len(message), 0]).view(torch.uint8), message])
        received = self._gather_padded(framed[:_OPENING_BYTES], _OPENING_BYTES)
        longest = max(int(row[:_LENGTH_BYTES].view(torch.int64)[0]) for row in received)
        if _LENGTH_BYTES + longest > _OPENING_BYTES:
            return self._gather_padded(message, longest)
        return [row[_LENGTH_BYTES:] for row in received]

    def _gather_padded(self, message: Tensor, size: int) -> list[Tensor]:
        received = [message.new_empty(size) for _ in range(self.count)]
        padded = torch.nn.functional.pad(message, (0, size - len(message)))
        with self._talking():
            dist.all_gather(received, padded, self.group)
        return received

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"the executor lost contact with another of the {self.count} ranks: it has ended, "
                f"or did not make the same call within {self._timeout:g} s. {error}"
            ) from error


def _join(timeout: float) -> Any:
    limit = datetime.timedelta(seconds=timeout)
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=limit)
        atexit.register(_leave)
    groups = _groups.setdefault(dist.group.WORLD, {})
    if timeout not in groups:
        groups[timeout] = dist.new_group(backend="gloo", timeout=limit)
    return groups[timeout]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
