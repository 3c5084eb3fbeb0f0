"""Stands in for ``intel_extension_for_pytorch``."""

from . import quantization

__all__ = ["quantization"]
