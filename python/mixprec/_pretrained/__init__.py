"""Loading Hugging Face checkpoints straight into low precision."""

from .entry import from_pretrained

__all__ = ["from_pretrained"]
