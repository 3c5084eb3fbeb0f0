"""transformers labels a saved model with its first parameter's dtype, and loads it in that."""

import functools
from typing import Any

import torch
from torch.nn import Module

from mixprec._optim.checkpoints import masters_of


def label_as_fp32(model: Module) -> None:
    """Makes ``save_pretrained`` name the dtype that it writes, in each part that has the method."""
    for part in model.modules():
        if "PreTrainedModel" in (base.__name__ for base in type(part).__mro__):
            vars(part).setdefault("save_pretrained", functools.partial(_save_pretrained, part))


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(master.is_live() for module in model.modules() for master in masters_of(module)):
        # A second view of the model, so that the first keeps the dtype that its forward pass reads.
        kind: type = type(model)
        view: Any = object.__new__(_in_fp32(kind))
        vars(view).update(vars(model))
        model = view
        _label(model.config)
    return type(model).save_pretrained(model, *args, **kwargs)


def _label(config: Any) -> None:
    config.dtype = torch.float32
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _label(part)


@functools.cache
def _in_fp32(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "dtype": torch.float32})
