"""Per-thread regions that set the precision of converted layers."""

from .context import autocast

__all__ = ["autocast"]
