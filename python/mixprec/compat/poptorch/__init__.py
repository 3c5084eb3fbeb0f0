"""PopTorch's names for ``mixprec.Executor``: ``import mixprec.compat.poptorch as poptorch``."""

from mixprec.compat.poptorch._loader import DataLoader, DataLoaderMode
from mixprec.compat.poptorch._models import (
    Error,
    PoplarExecutor,
    identity_loss,
    inferenceModel,
    trainingModel,
)
from mixprec.compat.poptorch._options import AnchorMode, Options, OutputMode, ReductionType

__all__ = [
    "AnchorMode",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Options",
    "OutputMode",
    "PoplarExecutor",
    "ReductionType",
    "identity_loss",
    "inferenceModel",
    "trainingModel",
]
