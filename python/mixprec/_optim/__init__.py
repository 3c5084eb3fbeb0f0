"""Training with 16-bit parameters: master weights and loss scaling."""

from mixprec._optim.attach import master_weights
from mixprec._optim.scaler import GradScaler

__all__ = ["GradScaler", "master_weights"]
