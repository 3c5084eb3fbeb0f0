"""Training with 16-bit parameters: master weights and loss scaling."""

from .attach import master_weights
from .scaler import GradScaler

__all__ = ["GradScaler", "master_weights"]
