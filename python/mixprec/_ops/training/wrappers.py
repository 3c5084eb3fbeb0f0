"""What surrounds the fused operators' passes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from mixprec._core.state import NO_OVERRIDES, thread, update_thread
from mixprec._torch.tensors import is_legacy_batched

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_Backward = Callable[[Any, Tensor], Any]


def unlisted(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Hides its own arithmetic from a region's lists, which are about the model's."""

    @functools.wraps(function)
    def hidden(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        if (functions := thread.state.functions) is NO_OVERRIDES:
            return function(*args, **kwargs)
        try:
            update_thread(functions=NO_OVERRIDES)
            return function(*args, **kwargs)
        finally:
            update_thread(functions=functions)

    return hidden


def first_order(backward: _Backward) -> _Backward:
    """torch's ``once_differentiable`` would let a second derivative pass with terms missing."""

    @functools.wraps(backward)
    def checked(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled() or is_legacy_batched(gradient):
            option = "create_graph" if torch.is_grad_enabled() else "is_grads_batched"
            raise RuntimeError(
                f"a compiled model's backward pass does not support {option}=True:"
                " leave out mixprec.compile"
            )
        return backward(ctx, gradient)

    return unlisted(checked)
