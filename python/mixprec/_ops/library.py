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
    torch.library.register_vmap(operator, _sample_by_sample(operator, shapes), lib=_LIBRARY)
    return operator


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An operator made of other ones, from which it gets its shapes and gradients."""
    name, operator = _define(schema)
    parameters = enumerate(operator._schema.arguments)
    required = {at: each.name for at, each in parameters if str(each.type) == "Tensor"}

    def checked(*arguments: Any) -> Any:
        # The dispatcher lets None through as an undefined tensor.
        for at, parameter in required.items():
            if arguments[at] is None:
                raise TypeError(f"{parameter} must be a tensor, got NoneType")
        return function(*arguments)

    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, checked, key)
    return operator


def _sample_by_sample(operator: Any, shapes: Callable[..., Any]) -> Callable[..., Any]:
    # Each sample has its own fp8 scales, so they cannot be folded into one product.
    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        count = info.batch_size

        def select(tensor: torch.Tensor, dim: int, index: int) -> torch.Tensor:
            # An empty batch has no sample, but its sum has the shape of one.
            return tensor.select(dim, index) if count else tensor.float().sum(dim).to(tensor.dtype)

        def sample(index: int) -> list[Any]:
            return [
                select(argument, dim, index) if isinstance(dim, int) else argument
                for argument, dim in zip(arguments, dims, strict=True)
            ]

        results = [operator(*sample(index)) for index in range(count)] or [shapes(*sample(0))]
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results)[:count], 0
        stacked = tuple(torch.stack(parts)[:count] for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule
