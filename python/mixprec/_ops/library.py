"""Registers kernels in the ``mp`` namespace."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("mp", "DEF")


def _define(schema: str) -> tuple[str, Any]:
    name = schema.split("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload = name.partition(".")
    return name, getattr(getattr(torch.ops.mp, packet), overload or "default")


def define_kernel(schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """An operator that compilers do not look into. ``shapes`` returns unfilled results."""
    name, operator = _define(schema)
    _LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(operator, shapes, lib=_LIBRARY)
    torch.library.register_vmap(operator, _sample_by_sample(operator), lib=_LIBRARY)
    return operator


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An operator made of other ones, from which it gets its shapes and gradients."""
    name, operator = _define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, function, key)
    return operator


def _sample_by_sample(operator: Any) -> Callable[..., Any]:
    # Each sample has its own fp8 scales, so they cannot be folded into one product.
    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        def sample(index: int) -> list[Any]:
            return [
                argument.select(dim, index) if isinstance(dim, int) else argument
                for argument, dim in zip(arguments, dims, strict=True)
            ]

        results = [operator(*sample(index)) for index in range(info.batch_size)]
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results), 0
        stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule
