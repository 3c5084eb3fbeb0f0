"""``compare``: which way to run a model is the fastest here, and what it costs in accuracy."""

from mixprec._tools.compare.compare import compare

__all__ = ["compare"]
