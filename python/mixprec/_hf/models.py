"""Recognising transformers' classes without importing it, and naming a version that fails."""

import sys
from typing import Any

from torch.nn import Module

from mixprec._torch.lookup import imported_class


def pretrained_models(model: Module) -> list[Any]:
    """The transformers models in ``model``, itself included. A user may save any of them."""
    base = imported_class("transformers.modeling_utils", "PreTrainedModel")
    return [part for part in model.modules() if isinstance(part, base)]


def is_conv1d(cls: type) -> bool:
    """Despite its name, GPT-2's ``Conv1D`` is a Linear."""
    return cls is imported_class("transformers.pytorch_utils", "Conv1D")


def heads(model: Module) -> list[Module]:
    found = []
    for part in pretrained_models(model):
        labels, inner = getattr(part.config, "num_labels", None), set(part.base_model.modules())
        found.append(part.get_output_embeddings())
        found += [
            x for x in part.modules() if x not in inner and getattr(x, "out_features", 0) == labels
        ]
    return [each for head in found if isinstance(head, Module) for each in head.modules()]


def unsupported(feature: str, cause: str) -> str:
    version = sys.modules["transformers"].__version__
    return (
        f"mixprec cannot support {feature} with transformers {version}: {cause};"
        " update mixprec, or install an earlier transformers"
    )
