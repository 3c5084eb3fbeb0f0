"""Training with 16-bit parameters: master weights and loss scaling."""

from .attach import master_weights
from .callbacks import master_weights_callback
from .scaler import GradScaler

__all__ = ["GradScaler", "master_weights", "master_weights_callback"]
