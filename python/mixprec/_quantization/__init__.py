"""Frozen 8-bit weights, and the calibration of static input scales."""

from mixprec._quantization.calibrate import calibrate
from mixprec._quantization.calibration import Calibration
from mixprec._quantization.quantize import quantize

__all__ = ["Calibration", "calibrate", "quantize"]
