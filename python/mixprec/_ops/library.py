"""Registers kernels in the ``mp`` namespace."""

import re
from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("mp", "DEF")


def _define(schema: str, pt2_compliant: bool) -> tuple[str, Any]:
    name = schema.split("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,) if pt2_compliant else ())
    packet, _, overload = name.partition(".")
    return name, getattr(getattr(torch.ops.mp, packet), overload or "default")


def define_kernel(
    schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any], pt2_compliant: bool = True
) -> Any:
    """An operator that compilers do not look into. ``shapes`` returns unfilled results."""
    name, operator = _define(schema, pt2_compliant)
    _LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(operator, shapes, lib=_LIBRARY)
    torch.library.register_vmap(operator, _sample_by_sample(operator, shapes), lib=_LIBRARY)
    return operator


def define_gradient(operator: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An operator made of other ones, from which it gets its shapes and gradients.

    The dispatcher leaves out trailing arguments that have their default values, so ``function``
    must repeat the schema's defaults.
    """
    # One that writes to an amax history is compiled to `_note_amax_undeclared`.
    name, operator = _define(schema, pt2_compliant="(a!)" not in schema)
    parameters = enumerate(schema.partition("(")[2].partition(") ->")[0].split(", "))
    required = {at: found[1] for at, x in parameters if (found := re.match(r"Tensor (\w+)", x))}

    def checked(*arguments: Any, **keywords: Any) -> Any:
        # The dispatcher lets None through as an undefined tensor.
        for at, parameter in required.items():
            if arguments[at] is None:
                raise TypeError(f"{parameter} must be a tensor, got NoneType")
        return function(*arguments, **keywords)

    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, checked, key)
    return operator


def _sample_by_sample(operator: Any, shapes: Callable[..., Any]) -> Callable[..., Any]:
    """A rule for vmap. Each sample has its own fp8 scales, so they cannot share one product."""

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
        if results[0] is None:
            return None, None
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results)[:count], 0
        stacked = tuple(torch.stack(parts)[:count] for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule
