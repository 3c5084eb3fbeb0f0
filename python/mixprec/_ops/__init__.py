"""The operators ``torch.ops.mp.*``, and what the layers build on."""

from mixprec._core.recording import Product, recording
from mixprec._ops import casts, frozen
from mixprec._ops.convolution import convolution
from mixprec._ops.grouped import grouped_mm
from mixprec._ops.linear import linear
from mixprec._ops.matmul import matmul

__all__ = [
    "Product",
    "casts",
    "convolution",
    "frozen",
    "grouped_mm",
    "linear",
    "matmul",
    "recording",
]
