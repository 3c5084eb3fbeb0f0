"""Process-wide replacements for stock's 16-bit CPU kernels."""

from .switch import Acceleration, accelerate, is_accelerated, stock_is_native

__all__ = ["Acceleration", "accelerate", "is_accelerated", "stock_is_native"]
