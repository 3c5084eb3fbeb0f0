"""Undoing changes to a model, such as one that an interrupt or a failed allocation cut short."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from mixprec._core import integration
from mixprec._core.commits import Action, commit
from mixprec._torch.modules import load_hooks


def restorer(table: dict[Any, Any]) -> Action:
    """An action that gives ``table`` its present entries back, in their present order."""
    return partial(commit, table.clear, partial(table.update, dict(table)))


def change_modules(model: Module, change: Callable[[], object]) -> None:
    """If ``change`` raises, each module gets back its class, attributes and parameters.

    It is no context manager, since an interrupt can come between a ``with`` block and its exit.
    """
    modules = [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)]
    classes = list(map(type, modules))
    tables = [table for x in modules for table in (vars(x), x._parameters, load_hooks(x))]
    tables += map(vars, integration.active.configs(model))
    restorers = list(map(restorer, tables))
    try:
        change()
    except BaseException:
        for restore in restorers:
            restore()
        for module, cls in zip(modules, classes, strict=True):
            if type(module) is not cls:
                module.__class__ = cls
        raise
