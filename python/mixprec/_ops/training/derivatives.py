"""Refuses what the fused backward passes cannot give."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixprec._torch.tensors import is_legacy_batched

_Backward = Callable[[Any, Tensor], Any]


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

    return checked
