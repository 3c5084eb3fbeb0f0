"""Weights frozen at 8 or 4 bits, and the calibration of their inputs."""

from mixprec._quantization.calibrate import calibrate
from mixprec._quantization.calibration import Calibration
from mixprec._quantization.quantize import quantize

__all__ = ["Calibration", "calibrate", "quantize"]
