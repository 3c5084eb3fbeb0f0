"""All messages between the processes that share an executor or a saved checkpoint."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixprec._tools import pickling

# gloo ends the process if the sizes in a collective differ, so each exchange opens with this
# many bytes. That is room for a loss or a few shapes, which then need no second collective.
_OPENING_BYTES = 2048
# With a tag of its own, a call that only some ranks make cannot pair up with other traffic.
_TAG = 0x6D70


class LostRankError(RuntimeError):
    """Another rank has ended or did not answer, so no further message can be sent."""


@contextlib.contextmanager
def reporting_lost_ranks(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(f"{message} {error}") from error


class Ranks:
    """The processes of a gloo group, or without a group just this one.

    ``when_lost`` opens the message of a ``LostRankError``.
    """

    rank, count = 0, 1

    def __init__(self, group: Any = None, when_lost: str = "") -> None:
        self.group, self._when_lost = group, when_lost
        if group is not None:
            self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)

    # Collectives, for a group that carries no other traffic. Objects are pickled.

    def all_reduce(self, values: Tensor) -> None:
        with reporting_lost_ranks(self._when_lost):
            dist.all_reduce(values, group=self.group)

    def all_gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        """Each rank's value. If any rank brings an error instead, all of them raise."""
        if self.count == 1:
            if error is not None:
                raise error
            return [value]
        if error is None:
            try:
                message = pickling.dumps((value, None))
            except Exception as unpicklable:
                error = unpicklable
        if error is not None:
            message = pickling.dumps((None, f"{type(error).__name__}: {error}"))
        values, failures = zip(*map(pickling.loads, self._all_gather_bytes(message)), strict=True)
        if error is not None:
            raise error
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise RuntimeError(f"rank {rank} of {self.count} failed with {failure}")
        return list(values)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        message = pickling.dumps(value) if self.rank == 0 else None
        size = self.all_gather(None if message is None else len(message))[0]
        if message is None:
            message = torch.empty(size, dtype=torch.uint8)
        self._transfer(dist.broadcast, message, group_src=0)
        return value if self.rank == 0 else pickling.loads(message)

    def _all_gather_bytes(self, message: Tensor) -> list[Tensor]:
        # Two integers keep the message behind them aligned for any dtype.
        length = torch.tensor([len(message), 0]).view(torch.uint8)
        opening = torch.cat([length, message[: _OPENING_BYTES - len(length)]])
        received = self._all_gather_padded(opening, _OPENING_BYTES)
        longest = max(int(row.view(torch.int64)[0]) for row in received)
        if len(length) + longest > _OPENING_BYTES:
            return self._all_gather_padded(message, longest)
        return [row[len(length) :] for row in received]

    def _all_gather_padded(self, message: Tensor, size: int) -> list[Tensor]:
        received = [message.new_empty(size) for _ in range(self.count)]
        padded = torch.nn.functional.pad(message, (0, size - len(message)))
        with reporting_lost_ranks(self._when_lost):
            dist.all_gather(received, padded, self.group)
        return received

    # Messages to and from rank 0, for a group of the user's. Nothing is pickled.

    def gather_json(self, document: Any) -> list[Any]:
        """Every rank's document on rank 0, and nothing elsewhere."""
        if self.rank == 0:
            return [document, *map(self._receive_json, range(1, self.count))]
        self._send_json(document, range(1))
        return []

    def broadcast_json(self, document: Any) -> Any:
        """Rank 0's document."""
        if self.rank != 0:
            return self._receive_json(0)
        if self.count > 1:
            self._send_json(document, range(1, self.count))
        return document

    def send_bytes(self, data: bytearray, rank: int) -> None:
        self._transfer(dist.send, data, group_dst=rank, tag=_TAG)

    def receive_bytes(self, length: int, rank: int) -> bytearray:
        data = bytearray(length)
        self._transfer(dist.recv, data, group_src=rank, tag=_TAG)
        return data

    def broadcast_bytes(self, data: bytearray) -> None:
        """In place. All ranks must be known to be making this call, with one length."""
        if self.count > 1:
            self._transfer(dist.broadcast, data, group_src=0)

    def _send_json(self, document: Any, ranks: range) -> None:
        text = bytearray(json.dumps(document).encode())
        for rank in ranks:
            self.send_bytes(bytearray(len(text).to_bytes(8, "little")), rank)
            self.send_bytes(text, rank)

    def _receive_json(self, rank: int) -> Any:
        length = int.from_bytes(self.receive_bytes(8, rank), "little")
        return json.loads(self.receive_bytes(length, rank))

    def _transfer(self, operation: Any, data: bytearray | Tensor, **peer: int) -> None:
        if len(data):
            tensor = data if isinstance(data, Tensor) else torch.frombuffer(data, dtype=torch.uint8)
            with reporting_lost_ranks(self._when_lost):
                operation(tensor, group=self.group, **peer)
