"""``ipex.amp``."""

import torch

import mixprec
from mixprec.compat.ipex._modes import AutoMixPrecision
from mixprec.compat.ipex.conf import INT8_DTYPES, AmpConf

__all__ = ["autocast", "calibrate"]


def autocast(
    enabled: bool = True, configure: AmpConf | None = None
) -> mixprec.autocast | AutoMixPrecision:
    """A region, or a decorator, in the dtype of ``configure``: bf16 by default."""
    configure = AmpConf() if configure is None else configure
    if not isinstance(configure, AmpConf):
        raise TypeError(f"configure must be an AmpConf, got {configure!r}")
    if configure.dtype in INT8_DTYPES and enabled:
        return AutoMixPrecision(configure)
    if configure.dtype in (torch.float32, *INT8_DTYPES):
        return mixprec.autocast(enabled=False)
    return mixprec.autocast(configure.dtype, enabled)


def calibrate() -> AutoMixPrecision:
    """Records ranges for the newest int8 ``AmpConf``."""
    return AutoMixPrecision(torch.int8, "calibration")
