"""Finds RMSNorm where it is spelled out, up to its weight."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixprec._compile.calls import apply, example_dtype, is_number, name_of, tensor_of
from mixprec._compile.passes.edits import (
    can_join,
    has_write_between,
    is_plain_float,
    operands,
    replace,
    uncast,
)


def normalize_rms(input: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    wide = input.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(dtype)


def _squared(node: Any) -> Any:
    (base, exponent), (left, right) = operands(node, "pow", 2), operands(node, "mul", 2)
    if is_number(exponent) and exponent == 2:
        return base
    return left if left is not None and left is right else operands(node, "square", 1)[0]


def _mean_of_rows(input: Node, dim: Any = None, keepdim: Any = False) -> Node | None:
    tensor = tensor_of(input)
    last = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    return (
        input if tensor is not None and keepdim is True and last in (-1, tensor.dim() - 1) else None
    )


def _variance(node: Node) -> tuple[Any, Any]:
    """For x * rsqrt(v), x * v ** -0.5 and x / sqrt(v), x and v."""
    top, bottom = operands(node, "div", 2)
    if name_of(bottom) == "sqrt":
        return top, operands(bottom, "sqrt", 1)[0]
    factors = operands(node, "mul", 2)
    for input, factor in factors, factors[::-1]:
        base, exponent = operands(factor, "pow", 2)
        if name_of(factor) == "rsqrt" or (is_number(exponent) and exponent == -0.5):
            return input, base or operands(factor, "rsqrt", 1)[0]
    return None, None


def run(graph: Graph) -> None:
    for node in list(graph.nodes):
        input, variance = _variance(node)
        mean, eps = operands(variance, "add", 2)
        if name_of(mean) != "mean" or not is_number(eps) or not is_plain_float(node):
            continue
        square = apply(_mean_of_rows, mean)
        if (
            square is not None
            and is_plain_float(input)
            and uncast(_squared(square)) is uncast(input)
            and not has_write_between(uncast(input), node)
            and can_join(square, node)
        ):
            replace(node, normalize_rms, input, eps, example_dtype(node))
