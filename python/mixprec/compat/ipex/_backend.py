"""``torch.compile(model, backend="ipex")``."""

from collections.abc import Callable
from typing import Any


def backend(module: Any, example_inputs: list[Any], **tuning: Any) -> Callable[..., Any]:
    """It is mixprec's. ``options`` and ``mode`` would tune Inductor's kernels."""
    from mixprec._compile.backend import backend as ours  # It imports Dynamo.

    return ours(module, example_inputs)
