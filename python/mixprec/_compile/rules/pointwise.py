"""Calls that work value by value, or only move values."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mixprec import _C
from mixprec._compile import formulas
from mixprec._compile.calls import CASTS, is_number
from mixprec._compile.layouts import Layout, are_equal, dense_layout
from mixprec._compile.rules.site import Site, require
from mixprec._compile.work import Apply, Direct, Formula, Joined, Precomputed, Step
from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._ops.formulas import Function

_READABLE = (*FLOAT_DTYPES, torch.int8, torch.bool)


def _operand(site: Site, value: Any) -> Formula:
    if is_number(value):
        return float(value)
    site.layout(value, _READABLE)
    return value


def combined(function: Function, *operands: Formula) -> Apply:
    return Apply(function, operands)


def _unary(function: Function) -> Callable[..., Formula]:
    return lambda site, input, inplace=False: combined(function, _operand(site, input))


def _binary(function: Function) -> Callable[..., Formula]:
    def rule(
        site: Site, input: Any, other: Any, *, alpha: Any = 1, rounding_mode: Any = None
    ) -> Formula:
        require(rounding_mode is None, "it rounds")
        second = _operand(site, other)
        if alpha != 1:
            second = combined(Function.MULTIPLY, second, _operand(site, alpha))
        return combined(function, _operand(site, input), second)

    return rule


def _gelu(site: Site, input: Node, approximate: str = "none") -> Formula:
    return combined(
        Function.GELU if approximate == "none" else Function.GELU_TANH, _operand(site, input)
    )


def _clamp(site: Site, input: Node, min: Any = None, max: Any = None) -> Formula:
    formula = _operand(site, input)
    for function, limit in (Function.MAXIMUM, min), (Function.MINIMUM, max):
        if limit is not None:
            require(is_number(limit) and limit == limit, "a limit is no number")
            formula = combined(function, formula, float(limit))
    return formula


def _pow(site: Site, input: Node, exponent: Any) -> Formula:
    require(is_number(exponent) and exponent in (2, 3), "the exponent is neither 2 nor 3")
    base = _operand(site, input)
    square = combined(Function.MULTIPLY, base, base)
    return square if exponent == 2 else combined(Function.MULTIPLY, square, base)


def _cat(site: Site, tensors: Any, dim: Any = 0) -> Formula:
    require(type(dim) is int and isinstance(tensors, (list, tuple)), "its arguments vary")
    dim %= len(site.result.sizes)
    parts = [(site.layout(each, _READABLE).sizes, each) for each in tensors]
    return Joined(dim, tuple((sizes[dim], each) for sizes, each in parts if 0 not in sizes))


def _reshape(site: Site, input: Node, *sizes: Any, **options: Any) -> Direct:
    """One that copies."""
    source = site.layout(input)
    require(site.result.is_dense(), "its result is not contiguous")
    target = dense_layout(site.result.root, source.dtype, source.sizes)
    return Direct(
        lambda _: Step("copy", _C.pointwise_instruction, (formulas.fields(source, target),), target)
    )


def _batch_norm(
    site: Site,
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Formula:
    require(site.node.target is F.batch_norm and training is False, "it takes statistics")
    sizes = (site.result.sizes[1], *[1] * (len(site.result.sizes) - 2))

    def by_channel(vector: Any) -> Layout:
        layout = site.layout(vector)
        require(len(layout.sizes) == 1 and are_equal(layout.sizes[0], sizes[0]), "a size differs")
        return layout._replace(sizes=sizes, strides=layout.strides * len(sizes))

    scale = combined(
        Function.RSQRT, combined(Function.ADD, by_channel(running_var), _operand(site, eps))
    )
    if weight is not None:
        scale = combined(Function.MULTIPLY, scale, by_channel(weight))
    moved = combined(Function.MULTIPLY, scale, by_channel(running_mean))
    shift = combined(Function.SUBTRACT, 0.0 if bias is None else by_channel(bias), moved)
    scaled = combined(Function.MULTIPLY, _operand(site, input), Precomputed(scale, sizes))
    return combined(Function.ADD, scaled, Precomputed(shift, sizes))


def _copy(site: Site, input: Node, *target: Any, **options: Any) -> Formula:
    return _operand(site, input)


RULES: dict[str, Callable[..., Any]] = {
    "add": _binary(Function.ADD),
    "sub": _binary(Function.SUBTRACT),
    "mul": _binary(Function.MULTIPLY),
    "div": _binary(Function.DIVIDE),
    "neg": lambda site, input: combined(Function.MULTIPLY, _operand(site, input), -1.0),
    "pow": _pow,
    "square": lambda site, input: _pow(site, input, 2),
    "clamp": _clamp,
    "relu": lambda site, input, inplace=False: _clamp(site, input, 0),
    "relu6": lambda site, input, inplace=False: _clamp(site, input, 0, 6),
    "hardtanh": lambda site, input, min_val=-1, max_val=1, inplace=False: _clamp(
        site, input, min_val, max_val
    ),
    "gelu": _gelu,
    **{
        x.name.lower(): _unary(x)
        for x in (Function.RSQRT, Function.SIGMOID, Function.TANH, Function.SILU)
    },
    **dict.fromkeys((*CASTS, "clone"), _copy),
    "reshape": _reshape,
    "flatten": _reshape,
    "cat": _cat,
    "batch_norm": _batch_norm,
}
