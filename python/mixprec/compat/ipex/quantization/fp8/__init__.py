"""Stands in for ``intel_extension_for_pytorch.quantization.fp8``."""

from mixprec.compat.ipex.quantization.fp8._checkpoints import load_checkpoint
from mixprec.compat.ipex.quantization.fp8._layers import FP8Linear, prepare_fp8
from mixprec.compat.ipex.quantization.fp8._regions import DelayedScaling, Format, fp8_autocast

__all__ = [
    "DelayedScaling",
    "FP8Linear",
    "Format",
    "fp8_autocast",
    "load_checkpoint",
    "prepare_fp8",
]

# Pickles name the public path, so they survive a move of a private module.
for _class in (DelayedScaling, FP8Linear, Format):
    _class.__module__ = __name__
