"""Stands in for ``intel_extension_for_pytorch``."""

from mixprec.compat.ipex import amp, conf, core, jit, quantization
from mixprec.compat.ipex._modes import (
    AutoMixPrecision,
    enable_auto_mix_precision,
    enable_auto_optimization,
    get_auto_mix_precision,
)
from mixprec.compat.ipex._optimize import optimize
from mixprec.compat.ipex.conf import AmpConf
from mixprec.compat.ipex.core import *  # noqa: F403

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
