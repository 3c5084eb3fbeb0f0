"""Per-thread regions that set the precision of layers and functional calls."""

from mixprec._autocast.calls import call_unintercepted
from mixprec._autocast.casts import output_dtype
from mixprec._autocast.context import autocast, autocast_for_layers
from mixprec._autocast.exact_mode import exact

__all__ = ["autocast", "autocast_for_layers", "call_unintercepted", "exact", "output_dtype"]
