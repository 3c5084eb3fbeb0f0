"""Asking about the backward pass, and reaching the Python code that it runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

from mixprec._torch.dynamo import constant_when_compiled, never_compiled_alone
from mixprec._torch.lookup import private

_Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# Takes a function that returns a context, and a generator function. As with `torch.no_grad`, the
# result enters the context each time that the generator resumes.
decorate_generator = private("torch.utils._contextlib:context_decorator", "autocast on a generator")

# The custom functions in these are handed their precision, and may compile code in `backward`.
_EXEMPT_MODULES = ("mixprec.", "torch._")
# But these call a user's backward: that of a custom operator, or of a function under torch.func.
_FORWARDING_MODULES = ("torch._library.", "torch._functorch.autograd_function")

_stock_node_init, _stock_hooks_init = BackwardCFunction.__init__, saved_tensors_hooks.__init__
_tracker = ModuleTracker()


def in_backward() -> bool:
    """Whether this thread is in a backward pass, which includes recomputing activations."""
    return _tracker.is_bw


class _WrappedFunction:
    """Stands in for a custom function's class on the graph node of one call."""

    def __init__(self, function: Any, wrap: _Wrap) -> None:
        self._mp_function = function
        name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
        setattr(self, name, wrap(getattr(function, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mp_function, name)


def backward_code_patch(wrap: _Wrap) -> Callable[[], None]:
    """Returns a function that patches two of torch's constructors for good.

    From then on, a forward pass hands ``wrap`` each custom function's ``backward`` and each hook
    that unpacks saved tensors. The backward pass calls what ``wrap`` returned.
    """

    @never_compiled_alone
    def node_init(node: Any) -> None:
        module = node._forward_cls.__module__
        if module.startswith(_EXEMPT_MODULES) and not module.startswith(_FORWARDING_MODULES):
            type(node).__init__ = _stock_node_init  # Its later calls then cost nothing.
        else:
            node._forward_cls = _WrappedFunction(node._forward_cls, wrap)

    @never_compiled_alone
    def hooks_init(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
        if not isinstance(unpack_hook, torch.fx.GraphModule):  # torch.compile inlines those.
            unpack_hook = wrap(unpack_hook)
        _stock_hooks_init(hooks, pack_hook, unpack_hook)

    @constant_when_compiled
    def install() -> None:
        if BackwardCFunction.__init__ is not node_init:
            saved_tensors_hooks.__init__ = hooks_init  # type: ignore[assignment]
            BackwardCFunction.__init__ = node_init  # type: ignore[assignment]

    return install
