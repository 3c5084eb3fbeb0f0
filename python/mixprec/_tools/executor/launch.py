"""Joining the other processes that ``torchrun`` has launched."""

import atexit
import datetime
import os
import weakref
from typing import Any

import torch.distributed as dist

from mixprec._tools.ranks import Ranks, reporting_lost_ranks

DEFAULT_TIMEOUT = 600.0

# For each default group, our own groups by timeout. The user's collectives never meet ours.
_groups: weakref.WeakKeyDictionary[Any, dict[float, Any]] = weakref.WeakKeyDictionary()


def count_ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if launched else 1


def join_ranks(timeout: float = DEFAULT_TIMEOUT) -> Ranks:
    """All processes of the launch. Each must call this."""
    if count_ranks() == 1:
        return Ranks()
    when_lost = (
        f"the executor lost contact with another of the {count_ranks()} ranks: it has ended, "
        f"or did not make the same call within {timeout:g} s."
    )
    limit = datetime.timedelta(seconds=timeout)
    with reporting_lost_ranks(when_lost):
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=limit)
            atexit.register(_leave)
        groups = _groups.setdefault(dist.group.WORLD, {})
        if timeout not in groups:
            groups[timeout] = dist.new_group(backend="gloo", timeout=limit)
    return Ranks(groups[timeout], when_lost)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
