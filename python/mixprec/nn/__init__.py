"""Subclasses of the stock layers that multiply in low precision."""

from mixprec.nn._attention import MultiheadAttention
from mixprec.nn._convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from mixprec.nn._linear import Linear

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Linear",
    "MultiheadAttention",
]

# Pickles name the public path, so they survive a move of a private module.
for _name in __all__:
    globals()[_name].__module__ = __name__
