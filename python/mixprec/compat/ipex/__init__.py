"""Stands in for ``intel_extension_for_pytorch``."""

from mixprec._torch.dynamo import register_backend as _register_backend
from mixprec.compat.ipex import _backend, amp, conf, core, jit, llm, quantization
from mixprec.compat.ipex._modes import (
    AutoMixPrecision,
    enable_auto_mix_precision,
    enable_auto_optimization,
    get_auto_mix_precision,
)
from mixprec.compat.ipex._optimize import fast_bert, optimize
from mixprec.compat.ipex._settings import (
    FP32MathMode,
    disable_auto_channels_last,
    enable_auto_channels_last,
    enable_onednn_fusion,
    get_fp32_math_mode,
    set_fp32_math_mode,
)
from mixprec.compat.ipex.conf import AmpConf
from mixprec.compat.ipex.core import *  # noqa: F403

# The release whose signatures these are. Programs choose their calls by it.
__version__ = "2.8.0+cpu"
DEVICE = "cpu"
enable_auto_mixed_precision = enable_auto_mix_precision
optimize_transformers = llm.optimize

_register_backend("ipex", _backend.backend)

__all__ = [
    "DEVICE",
    "AmpConf",
    "AutoMixPrecision",
    "FP32MathMode",
    "amp",
    "conf",
    "core",
    "disable_auto_channels_last",
    "enable_auto_channels_last",
    "enable_auto_mix_precision",
    "enable_auto_mixed_precision",
    "enable_auto_optimization",
    "enable_onednn_fusion",
    "fast_bert",
    "get_auto_mix_precision",
    "get_fp32_math_mode",
    "jit",
    "llm",
    "optimize",
    "optimize_transformers",
    "quantization",
    "set_fp32_math_mode",
]
__all__ += core.__all__
