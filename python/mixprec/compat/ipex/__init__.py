"""Stands in for ``intel_extension_for_pytorch``."""

from . import amp, conf, quantization
from ._optimize import optimize
from .conf import AmpConf

__all__ = ["AmpConf", "amp", "conf", "optimize", "quantization"]
