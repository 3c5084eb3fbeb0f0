"""Running many steps of many replicas in one call, in one process or on several ranks."""

from .errors import BatchError, ExecutorError
from .executor import Executor
from .loader import SharedLoader
from .losses import MarkedLoss, mark_loss

__all__ = ["BatchError", "Executor", "ExecutorError", "MarkedLoss", "SharedLoader", "mark_loss"]
