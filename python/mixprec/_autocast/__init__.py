"""Per-thread regions that set the precision of layers and functional calls."""

from mixprec._autocast.context import autocast, autocast_for_layers
from mixprec._autocast.replay import exact

__all__ = ["autocast", "autocast_for_layers", "exact"]
