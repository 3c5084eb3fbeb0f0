"""Paddle's mixed-precision calls, for torch models."""

from mixprec.compat.paddle import amp, device, jit, static
from mixprec.compat.paddle.device import get_device, set_device

__all__ = ["amp", "device", "get_device", "jit", "set_device", "static"]
