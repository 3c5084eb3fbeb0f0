"""bf16, fp16, fp8 and int8 that are faster than fp32, for PyTorch on CPUs."""

# The extension shares torch's OpenMP pool only if torch is loaded first.
from mixprec._torch import version as _torch_version  # noqa: F401

# isort: split
from mixprec import distributed, nn
from mixprec._accelerate import accelerate
from mixprec._autocast import autocast, exact
from mixprec._compile import compile
from mixprec._core import aliases as _aliases
from mixprec._core.backends import backends, set_backend
from mixprec._core.recipes import BlockScaling, CurrentScaling, DelayedScaling, Format, Int8Recipe
from mixprec._core.version import VERSION as __version__  # noqa: F401
from mixprec._hf import integration as _integration
from mixprec._hf.callbacks import master_weights_callback
from mixprec._hf.pretrained import from_pretrained
from mixprec._optim import GradScaler, master_weights
from mixprec._quantization import Calibration, calibrate, quantize
from mixprec._tools.checkpoints import load_checkpoint, save_checkpoint
from mixprec._tools.compare import compare
from mixprec._tools.executor import Executor
from mixprec._tools.report import report
from mixprec.nn._conversion.convert import convert, revert
from mixprec.nn._scale_updates import update_scales

_integration.install()
_aliases.install()

__all__ = [
    "BlockScaling",
    "Calibration",
    "CurrentScaling",
    "DelayedScaling",
    "Executor",
    "Format",
    "GradScaler",
    "Int8Recipe",
    "accelerate",
    "autocast",
    "backends",
    "calibrate",
    "compare",
    "compile",
    "convert",
    "distributed",
    "exact",
    "from_pretrained",
    "load_checkpoint",
    "master_weights",
    "master_weights_callback",
    "nn",
    "quantize",
    "report",
    "revert",
    "save_checkpoint",
    "set_backend",
    "update_scales",
]


def __getattr__(name: str) -> object:
    """These import an optional package, which takes seconds. So ``import *`` leaves them out."""
    if name == "QuantizationConfig":
        from mixprec._hf.pretrained.request import check_packages

        check_packages()
        from mixprec._hf.pretrained.quantizer import QuantizationConfig

        return QuantizationConfig
    raise AttributeError(f"module 'mixprec' has no attribute {name!r}")
