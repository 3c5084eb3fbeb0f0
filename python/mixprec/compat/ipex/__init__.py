"""Stands in for ``intel_extension_for_pytorch``."""

from . import amp, conf, core, jit, quantization
from ._modes import (
    AutoMixPrecision,
    enable_auto_mix_precision,
    enable_auto_optimization,
    get_auto_mix_precision,
)
from ._optimize import optimize
from .conf import AmpConf
from .core import *  # noqa: F403

DEVICE = "cpu"
enable_auto_mixed_precision = enable_auto_mix_precision

__all__ = [
    "DEVICE",
    "AmpConf",
    "AutoMixPrecision",
    "amp",
    "conf",
    "core",
    "enable_auto_mix_precision",
    "enable_auto_mixed_precision",
    "enable_auto_optimization",
    "get_auto_mix_precision",
    "jit",
    "optimize",
    "quantization",
]
__all__ += core.__all__
