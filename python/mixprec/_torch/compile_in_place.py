"""``Module.compile`` for the modules of which it would capture nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from mixprec._torch.lookup import unsupported


def compile_in_place(module: Module, **options: Any) -> None:
    """Dynamo starts no graph in a forward that is torch's own, such as a Sequential's."""
    if not (getattr(module.forward, "__module__", None) or "torch.").startswith("torch."):
        module.compile(**options)
        return
    if not hasattr(Module, "_compiled_call_impl"):
        raise unsupported("compiling in place", "Module has no _compiled_call_impl")

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    module._compiled_call_impl = compile_apart(call, **options)


def compile_apart(closure: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Dynamo limits the graphs of each code object, so closures may not share one."""
    closure.__code__ = closure.__code__.replace()
    return torch.compile(closure, **options)
