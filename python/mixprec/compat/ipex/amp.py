"""``ipex.amp``."""

import torch

import mixprec

from .conf import AmpConf

__all__ = ["autocast"]


def autocast(enabled: bool = True, configure: AmpConf | None = None) -> mixprec.autocast:
    """A region, or a decorator, in the dtype of ``configure``: bf16 by default."""
    configure = AmpConf() if configure is None else configure
    if not isinstance(configure, AmpConf):
        raise TypeError(f"configure must be an AmpConf, got {configure!r}")
    if configure.dtype == torch.float32:
        return mixprec.autocast(enabled=False)
    return mixprec.autocast(configure.dtype, enabled)
