"""Process-wide replacements for stock's 16-bit CPU kernels."""

from mixprec._accelerate.switch import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
