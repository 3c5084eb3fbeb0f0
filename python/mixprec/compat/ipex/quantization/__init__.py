"""Stands in for ``intel_extension_for_pytorch.quantization``."""

from mixprec.compat.ipex.quantization import fp8

__all__ = ["fp8"]
