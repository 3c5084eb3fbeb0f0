"""Raising an error of any rank on all of them, with the file's name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from mixprec._tools.ranks import LostRankError, Ranks

_RELAYED = {kind.__name__: kind for kind in (TypeError, ValueError, MemoryError, RuntimeError)}


class Failures:
    """Those of one save or load, among its ``ranks``."""

    def __init__(self, action: str, path: str, group: Any, alone: bool) -> None:
        if alone and group is not None:
            raise ValueError("give either group or alone=True")
        self._prefix = f"cannot {action} the checkpoint {path}"
        self._error: Exception | None = None
        self.ranks = Ranks()
        if not alone and dist.is_available() and dist.is_initialized():
            self.ranks = Ranks(
                dist.group.WORLD if group is None else group,
                f"{self._prefix}: another rank has ended, cannot be reached or did not make "
                f"this call, which all {dist.get_world_size(group)} must make:",
            )
            if self.ranks.rank < 0:
                raise ValueError(f"{self._prefix}: this process is not in the group")

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Keeps the first error for ``raise_any``, so that this rank's messages go on."""
        try:
            yield
        except LostRankError:
            raise
        except Exception as error:
            self._error = self._error or error

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """An error in the block on any rank is raised on all."""
        with self.deferred():
            yield
        self.raise_any()

    def raise_any(self) -> None:
        """All ranks must call it. Each raises its own error, or else the lowest rank's."""
        ranks, own = self.ranks, None if self._error is None else _describe(self._error)
        faults = ranks.broadcast_json(ranks.gather_json(own))
        if not any(faults):
            return
        rank = ranks.rank if own else next(rank for rank, fault in enumerate(faults) if fault)
        kind, number, cause = faults[rank]
        place = f" on rank {rank}" if ranks.count > 1 else ""
        message = f"{self._prefix}{place}: {cause}"
        error = _RELAYED[kind](message) if number is None else OSError(number, message)
        raise error from self._error


def _describe(error: Exception) -> tuple[str, int | None, str]:
    """Its built-in type, its errno and its text."""
    if isinstance(error, OSError) and error.errno is not None:
        return "OSError", error.errno, str(error.strerror)
    for name, kind in _RELAYED.items():
        if isinstance(error, kind):
            return name, None, str(error)
    return "RuntimeError", None, repr(error)
