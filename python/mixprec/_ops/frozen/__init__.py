"""Layers whose weights are frozen at 8 bits, or at 4."""

from mixprec._ops.frozen.calls import (
    FrozenCall,
    frozen_convolution,
    frozen_linear,
    frozen_operator,
    run_frozen,
    unfilled_result,
    with_channels_last,
)
from mixprec._ops.frozen.integer import is_int4, multiplies_integers, why_weights_only
from mixprec._ops.frozen.scheme import DYNAMIC, PER_ROW, SIGNED, STATIC, UNROUNDED, Scheme
from mixprec._ops.frozen.weights import INT4, WEIGHT_DTYPES, dequantize_weight, quantize_weight

__all__ = [
    "DYNAMIC",
    "INT4",
    "PER_ROW",
    "SIGNED",
    "STATIC",
    "UNROUNDED",
    "WEIGHT_DTYPES",
    "FrozenCall",
    "Scheme",
    "dequantize_weight",
    "frozen_convolution",
    "frozen_linear",
    "frozen_operator",
    "is_int4",
    "multiplies_integers",
    "quantize_weight",
    "run_frozen",
    "unfilled_result",
    "why_weights_only",
    "with_channels_last",
]
