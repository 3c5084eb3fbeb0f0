"""Checking a process group. A build of torch may have no ``torch.distributed`` at all."""

from typing import TYPE_CHECKING, TypeAlias

import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# None stands for the default group.
Group: TypeAlias = "ProcessGroup | None"


def size_of(group: Group) -> int:
    if not dist.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group('gloo') first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, got {group!r}")
    return dist.get_world_size(group)
