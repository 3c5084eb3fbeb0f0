"""Running many steps of many replicas in one call, in one process or on several ranks."""

from mixprec._tools.executor.errors import BatchError, ExecutorError
from mixprec._tools.executor.executor import Executor
from mixprec._tools.executor.loader import SharedLoader
from mixprec._tools.executor.losses import MarkedLoss, mark_loss

__all__ = ["BatchError", "Executor", "ExecutorError", "MarkedLoss", "SharedLoader", "mark_loss"]
