"""Whether anything still uses a storage."""

import torch

from mixprec._torch.lookup import private_or

# Without it, every storage seems to be in use.
_use_count = private_or("torch._C:_storage_Use_Count", lambda _: 2)


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Whether anything but its Python object refers to it, such as a tensor or a saved one."""
    return _use_count(storage._cdata) > 1
