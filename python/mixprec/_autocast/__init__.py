"""Per-thread regions that set the precision of layers and functional calls."""

from .context import autocast, autocast_for_layers
from .replay import exact

__all__ = ["autocast", "autocast_for_layers", "exact"]
