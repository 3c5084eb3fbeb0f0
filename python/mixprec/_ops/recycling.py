"""Gives large results the memory of earlier ones that are no longer in use.

malloc returns large blocks to the system, so each step would otherwise fault all their pages in
again. Results stay ordinary tensors, each with a resizable storage of exactly its size.
"""

import os
import sys
import threading
import weakref

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.system import physical_bytes
from mixprec._torch.dynamo import never_compiled_alone
from mixprec._torch.storage import has_tensors

_LEAST_BYTES = 1 << 18  # Faulting in less takes about as long as recycling it.
# A block is let go once this many results, or four for each block, have come without needing it.
_LEAST_PATIENCE = 512
_SCANNED = 16  # blocks from each end of a list, so that results that are kept slow no call


def _limit_by_environment() -> int:
    if not (value := os.environ.get("MIXPREC_REUSE_MB", "").strip()):
        return min(max(physical_bytes() // 16, 512 << 20), 2048 << 20)
    if not (value.isascii() and value.isdigit()):
        raise ValueError(f"MIXPREC_REUSE_MB must be a whole number of megabytes, got {value!r}")
    return int(value) << 20


class _Block:
    def __init__(self, tensor: Tensor, now: int) -> None:
        self.storage = tensor.untyped_storage()
        self.size, self.address, self.last_use = tensor.nbytes, tensor.data_ptr(), now

    def references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_as_it_was(self) -> bool:
        """Sharing and resizing move a storage, NumPy pins it, and a tracker waits for its end."""
        storage = self.storage
        is_same = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return is_same and storage.resizable() and not weakref.getweakrefcount(storage)


class Pool:
    """It holds at most ``limit`` bytes, in use or not."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._blocks: dict[int, list[_Block]] = {}  # by size, with the last one used at the end
        self._asked: dict[int, int] = {}  # when each size last was
        self._now = 0
        self._lock = threading.Lock()
        self._own_references = _Block(torch.empty(1, device="cpu"), 0).references()

    def held_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def clear(self) -> None:
        self._blocks, self._asked = {}, {}

    @never_compiled_alone
    def recycle(self, fresh: Tensor) -> None:
        """``fresh`` is dense and untouched, and nothing else refers to its storage."""
        # Nothing waits, so a lock that a fork or an interrupt left behind cannot hang a call.
        if type(fresh) is Tensor and fresh.nbytes <= self._limit and not self._lock.locked():
            with self._lock:
                self._serve(fresh)

    def _serve(self, fresh: Tensor) -> None:
        size, self._now = fresh.nbytes, self._now + 1
        blocks = self._blocks.get(size, [])
        while (block := self._find_free(blocks)) is not None:
            blocks.remove(block)
            if block.is_as_it_was():
                fresh.data = fresh.new_empty(0).set_(block.storage, 0, fresh.shape, fresh.stride())
                break
        # A size that comes only once is not worth keeping.
        if block is not None or (size in self._asked and self.held_bytes() + size <= self._limit):
            self._blocks[size] = [*blocks, _Block(fresh, self._now)]
        self._asked[size] = self._now
        if self._now % (_LEAST_PATIENCE // 4) == 0:
            self._forget_unused()

    def _find_free(self, blocks: list[_Block]) -> _Block | None:
        """The newest may still be in a cache. The oldest are those of the step before."""
        ends = blocks[: -_SCANNED - 1 : -1] + blocks[:-_SCANNED][:_SCANNED]
        return next(filter(self._is_free, ends), None)

    def _is_free(self, block: _Block) -> bool:
        return not has_tensors(block.storage) and block.references() == self._own_references

    def _forget_unused(self) -> None:
        since = self._now - max(_LEAST_PATIENCE, 4 * sum(map(len, self._blocks.values())))
        self._asked = {size: at for size, at in self._asked.items() if at > since}
        self._blocks = {
            size: [block for block in blocks if block.last_use > since and block.is_as_it_was()]
            for size, blocks in self._blocks.items()
            if size in self._asked
        }


pool = Pool(_limit_by_environment())
_C.recycle_with(pool.recycle, _LEAST_BYTES)


@never_compiled_alone
def recycled(fresh: Tensor) -> Tensor:
    """For a result that a kernel is about to fill."""
    if fresh.nbytes >= _LEAST_BYTES:
        pool.recycle(fresh)
    return fresh
