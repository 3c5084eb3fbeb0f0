"""Undoing a change to a model that an interrupt or a failed allocation cut short.

It is a function, since an interrupt can come between a ``with`` block and its exit.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module


def change_modules(model: Module, change: Callable[[], object]) -> None:
    """If ``change`` raises, each module gets back its class, attributes and parameters."""
    modules = [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)]
    classes = list(map(type, modules))
    slots: list[dict[Any, Any]] = [
        s for x in modules for s in (vars(x), x._parameters, x._load_state_dict_pre_hooks)
    ]
    configs = [vars(x).get("config") for x in modules]  # Those of transformers get a label.
    slots += [vars(config) for config in configs if hasattr(config, "to_diff_dict")]
    contents = [dict(slot) for slot in slots]
    try:
        change()
    except BaseException:
        for slot, content in zip(slots, contents, strict=True):
            slot.clear()
            slot.update(content)
        for module, cls in zip(modules, classes, strict=True):
            if type(module) is not cls:
                module.__class__ = cls
        raise
