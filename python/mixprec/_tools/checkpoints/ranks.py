"""The traffic between rank 0, which alone touches the file, and the others. Nothing is pickled."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

# With a tag of its own, a call that only some ranks make cannot pair up with other traffic.
_TAG = 0x6D70
_RELAYED = {kind.__name__: kind for kind in (TypeError, ValueError, MemoryError, RuntimeError)}


class LostRankError(RuntimeError):
    pass


class Ranks:
    """The processes in one call. A lone process is the case of one rank."""

    def __init__(self, action: str, path: str, group: Any, alone: bool) -> None:
        if alone and group is not None:
            raise ValueError("give either group or alone=True")
        self._failure = f"cannot {action} the checkpoint {path}"
        self._group = group
        self._error: Exception | None = None
        self.rank, self.count = 0, 1
        if not alone and dist.is_available() and dist.is_initialized():
            self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError(f"{self._failure}: this process is not in the group")

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keeps the first error for `agree`, so that this rank stays in step with the others."""
        try:
            yield
        except LostRankError:
            raise
        except Exception as error:
            self._error = self._error or error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error in the block on any rank is raised on all."""
        with self.deferring_errors():
            yield
        self.agree()

    def agree(self) -> None:
        own = None if self._error is None else _describe(self._error)
        faults = self.share(self.gather(own))
        if not any(faults):
            return
        rank = self.rank if own else next(rank for rank, fault in enumerate(faults) if fault)
        kind, number, cause = faults[rank]
        place = f" on rank {rank}" if self.count > 1 else ""
        message = f"{self._failure}{place}: {cause}"
        error = _RELAYED[kind](message) if number is None else OSError(number, message)
        raise error from self._error

    def gather(self, document: Any) -> list[Any]:
        """Every rank's JSON document on rank 0, and nothing elsewhere."""
        if self.rank == 0:
            return [document, *map(self._receive_json, range(1, self.count))]
        self._send_json(document, [0])
        return []

    def share(self, document: Any) -> Any:
        """Rank 0's JSON document."""
        if self.rank != 0:
            return self._receive_json(0)
        if self.count > 1:
            self._send_json(document, list(range(1, self.count)))
        return document

    def send(self, data: bytearray, rank: int) -> None:
        self._transfer(dist.send, data, group_dst=rank, tag=_TAG)

    def receive(self, length: int, rank: int) -> bytearray:
        data = bytearray(length)
        self._transfer(dist.recv, data, group_src=rank, tag=_TAG)
        return data

    def broadcast(self, data: bytearray) -> None:
        if self.count > 1:
            self._transfer(dist.broadcast, data, group_src=0)

    def _send_json(self, document: Any, ranks: list[int]) -> None:
        text = bytearray(json.dumps(document).encode())
        for rank in ranks:
            self.send(bytearray(len(text).to_bytes(8, "little")), rank)
            self.send(text, rank)

    def _receive_json(self, rank: int) -> Any:
        return json.loads(self.receive(int.from_bytes(self.receive(8, rank), "little"), rank))

    def _transfer(self, operation: Any, data: bytearray, **peer: int) -> None:
        if not data:
            return
        try:
            operation(torch.frombuffer(data, dtype=torch.uint8), group=self._group, **peer)
        except RuntimeError as error:
            raise LostRankError(
                f"{self._failure}: another rank has ended, cannot be reached or did not make "
                f"this call, which all {self.count} must make: {error}"
            ) from error


def _describe(error: Exception) -> tuple[str, int | None, str]:
    if isinstance(error, OSError) and error.errno is not None:
        return "OSError", error.errno, str(error.strerror)
    for name, kind in _RELAYED.items():
        if isinstance(error, kind):
            return name, None, str(error)
    return "RuntimeError", None, repr(error)
