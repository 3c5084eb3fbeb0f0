"""Running many steps of many replicas in one call, in one process or on several ranks."""

from mixprec._tools.executor.executor import Executor

__all__ = ["Executor"]
