"""Recognising what FSDP2's ``fully_shard`` has done to a model, without importing it."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from mixprec._torch.lookup import imported_class


def sharding_mixin() -> Any:
    """The class that ``fully_shard`` puts before a module's own. For ``isinstance``."""
    return imported_class("torch.distributed.fsdp", "FSDPModule")


def is_managed(module: Module) -> bool:
    """Whether ``fully_shard`` swaps its parameters: shards at rest, and whole ones in a pass."""
    return vars(module).get("_is_fsdp_managed_module", False)


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, imported_class("torch.distributed.tensor", "DTensor"))
