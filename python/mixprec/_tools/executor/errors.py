"""The executor's own errors, apart from those of the model that it runs."""


class ExecutorError(ValueError):
    """The model, its outputs or the ranks do not suit the executor's settings."""


class BatchError(ExecutorError):
    """The inputs cannot be cut into micro-batches."""
