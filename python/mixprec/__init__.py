"""bf16, fp16, fp8 and int8 that are faster than fp32, for PyTorch on CPUs."""

from importlib import metadata as _metadata

# The extension shares torch's OpenMP pool only if torch is loaded first.
from . import _torch_version  # noqa: F401

# isort: split
from . import distributed, nn
from ._accelerate import accelerate
from ._autocast import autocast, exact
from ._backends import backends, set_backend
from ._checkpoints import load_checkpoint, save_checkpoint
from ._convert import convert, revert
from ._executor import Executor
from ._optim import GradScaler, master_weights, master_weights_callback
from ._pretrained import from_pretrained
from ._quantization import Calibration, calibrate, quantize
from ._recipes import BlockScaling, CurrentScaling, DelayedScaling, Format
from ._report import report
from ._scale_updates import update_scales

try:
    __version__ = _metadata.version("mixprec")
except _metadata.PackageNotFoundError:  # A source tree that was built in place.
    __version__ = "unknown"

__all__ = [
    "BlockScaling",
    "Calibration",
    "CurrentScaling",
    "DelayedScaling",
    "Executor",
    "Format",
    "GradScaler",
    "accelerate",
    "autocast",
    "backends",
    "calibrate",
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
        from ._pretrained.request import check_packages

        check_packages()
        from ._pretrained.quantizer import QuantizationConfig

        return QuantizationConfig
    raise AttributeError(f"module 'mixprec' has no attribute {name!r}")
