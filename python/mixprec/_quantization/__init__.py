"""Frozen 8-bit weights, and the calibration of static input scales."""

from .calibrate import calibrate
from .calibration import Calibration
from .quantize import quantize

__all__ = ["Calibration", "calibrate", "quantize"]
