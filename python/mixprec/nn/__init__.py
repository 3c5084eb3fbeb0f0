"""Subclasses of the stock layers that multiply in low precision."""

from ._linear import Linear

__all__ = ["Linear"]

# Pickles name the public path, so they survive a move of the private module.
Linear.__module__ = __name__
