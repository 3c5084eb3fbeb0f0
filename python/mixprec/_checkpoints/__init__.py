"""Checkpoints of a whole training run, in one file that any number of ranks can resume from."""

from .load import load_checkpoint
from .save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
