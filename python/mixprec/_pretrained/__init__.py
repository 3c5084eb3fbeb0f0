"""Loading Hugging Face checkpoints straight into low precision."""

from .entry import from_pretrained
from .registration import register_with_transformers

register_with_transformers()

__all__ = ["from_pretrained"]
