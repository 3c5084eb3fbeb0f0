"""Loading Hugging Face checkpoints straight into low precision."""

from mixprec._hf.pretrained.entry import from_pretrained
from mixprec._hf.pretrained.registration import register_with_transformers

register_with_transformers()

__all__ = ["from_pretrained"]
