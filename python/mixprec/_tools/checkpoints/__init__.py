"""Checkpoints of a whole training run, in one file that any number of ranks can resume from."""

from mixprec._tools.checkpoints.load import load_checkpoint
from mixprec._tools.checkpoints.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
