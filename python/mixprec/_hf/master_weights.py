"""Making ``save_pretrained`` record fp32 for a model with master weights.

Its state dict holds fp32 values. But transformers records the dtype of the first parameter, and
would round the values to that when it loads them.
"""

import functools
from typing import Any

import torch
from torch.nn import Module

from mixprec._hf.models import pretrained_models
from mixprec._optim.state_dicts import live_masters


def save_as_fp32(model: Module) -> None:
    for part in pretrained_models(model):
        vars(part).setdefault("save_pretrained", functools.partial(_save_pretrained, part))


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    if live_masters(model):
        # A shallow copy claims the dtype, since the model's forward pass reads the real one.
        kind: type = type(model)
        view: Any = object.__new__(_in_fp32(kind))
        vars(view).update(vars(model))
        model = view
        _record_fp32(model.config)
    return type(model).save_pretrained(model, *args, **kwargs)


def _record_fp32(config: Any) -> None:
    config.dtype = torch.float32
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _record_fp32(part)


@functools.cache
def _in_fp32(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "dtype": torch.float32})
