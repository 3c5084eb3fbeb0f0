"""Layers whose weights are frozen at 8 bits."""

from mixprec._ops.frozen.calls import frozen_convolution, frozen_linear
from mixprec._ops.frozen.integer import multiplies_integers, why_weights_only
from mixprec._ops.frozen.scheme import DYNAMIC, PER_ROW, SIGNED, STATIC, UNROUNDED, Scheme
from mixprec._ops.frozen.weights import WEIGHT_DTYPES, dequantize_weight, quantize_weight

__all__ = [
    "DYNAMIC",
    "PER_ROW",
    "SIGNED",
    "STATIC",
    "UNROUNDED",
    "WEIGHT_DTYPES",
    "Scheme",
    "dequantize_weight",
    "frozen_convolution",
    "frozen_linear",
    "multiplies_integers",
    "quantize_weight",
    "why_weights_only",
]
