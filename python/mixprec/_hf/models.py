"""Recognising transformers' classes without importing it, and naming a version that fails."""

import sys
from typing import Any

from torch.nn import Module


def _loaded(module: str, name: str) -> Any:
    """No object can have the class before its module is imported. Until then this is ``()``."""
    return getattr(sys.modules.get(f"transformers.{module}"), name, ())


def pretrained_models(model: Module) -> list[Any]:
    """The transformers models in ``model``, itself included. A user may save any of them."""
    base = _loaded("modeling_utils", "PreTrainedModel")
    return [part for part in model.modules() if isinstance(part, base)]


def is_conv1d(cls: type) -> bool:
    """Despite its name, GPT-2's ``Conv1D`` is a Linear."""
    return cls is _loaded("pytorch_utils", "Conv1D")


def unsupported(feature: str, cause: str) -> str:
    version = sys.modules["transformers"].__version__
    return (
        f"mixprec cannot support {feature} with transformers {version}: {cause};"
        " update mixprec, or install an earlier transformers"
    )
