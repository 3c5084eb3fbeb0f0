"""Linear layers and convolutions: stock, converted and quantized."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from mixprec import _C
from mixprec._compile.calls import FROZEN, apply, name_of
from mixprec._compile.layouts import TYPE_CODES, Layout, are_equal
from mixprec._compile.rules.site import Site, require
from mixprec._compile.work import Groups, Producer, Writer
from mixprec._core.numerics import DTYPES, FLOAT_DTYPES, KernelSettings
from mixprec._ops.conv_geometry import ConvGeometry
from mixprec._ops.frozen import UNROUNDED, WEIGHT_DTYPES, Scheme, is_int4, multiplies_integers
from mixprec._ops.frozen.int4 import MAX_DEPTH


def _dense(writer: Writer, layout: Layout, order: list[int] | None = None) -> Layout:
    return layout if layout.is_dense(order) else writer.copy(layout, order)


def _flat(layout: Layout, order: Sequence[int] | None = None) -> Layout:
    require(layout.is_dense(order), "its codes are not in the kernel's order")
    return layout._replace(sizes=(math.prod(layout.sizes),), strides=(1,))


def _bias(site: Site, bias: Any, channels: int) -> Layout | None:
    layout = None if bias is None else site.layout(bias)
    require(
        layout is None or (len(layout.sizes) == 1 and are_equal(layout.sizes[0], channels)),
        "its bias is broadcast",
    )
    return layout


def _format_of(site: Site) -> int:
    """Of a stock product. Under autocast, its operands are rounded to the result's dtype."""
    return DTYPES.index(site.result.dtype)


def _linear(
    site: Site,
    input: Node,
    weight: Layout,
    bias: Any,
    format: int = 0,
    exact: bool = False,
    frozen: Any = None,
) -> Producer:
    rows, result = site.layout(input), site.result
    require(result.sizes and result.is_dense(), "its result is not contiguous")
    groups: Groups = list(range(len(result.sizes) - 1)), [len(result.sizes) - 1], []
    bias = _bias(site, bias, result.sizes[-1])
    is_integer = (
        frozen is not None
        and frozen[3]
        and isinstance(rows.sizes[-1], int)
        and rows.sizes[-1] <= MAX_DEPTH
    )

    def prepare(writer: Writer, *_: Any) -> Any:
        key = writer.code_key(input, frozen[1]) if is_integer else None
        matrix = _dense(writer, rows).merged(*groups[:2])
        held = weight if frozen or weight.is_dense([1, 0]) else _dense(writer, weight)
        return _C.layer_instruction, (
            matrix,
            held,
            bias and _dense(writer, bias),
            None,
            frozen,
            format,
            exact,
            key,
        )

    return Producer("linear", result, groups, prepare, (input, frozen[1]) if is_integer else None)


def _stock_linear(site: Site, input: Node, weight: Node, bias: Any = None) -> Producer:
    require(len(site.layout(weight).sizes) == 2, "its weight is no matrix")
    return _linear(site, input, site.layout(weight), bias, _format_of(site))


def _addmm(site: Site, input: Node, mat1: Node, mat2: Node) -> Producer:
    weight = site.layout(mat2)
    transposed = weight._replace(sizes=weight.sizes[::-1], strides=weight.strides[::-1])
    return _linear(site, mat1, transposed, input, _format_of(site))


def _order_of_images(result: Layout) -> tuple[list[int], bool]:
    """And whether that is channels last. Where both orders fit, it is the usual one."""
    first = list(range(len(result.sizes)))
    last = [0, *first[2:], 1]
    require(result.is_dense(first) or result.is_dense(last), "its result is not dense")
    return (first, False) if result.is_dense(first) else (last, True)


def _convolution(
    site: Site,
    input: Node,
    weight: Layout,
    bias: Any,
    kernel: Sequence[Any],
    steps: Sequence[Any],
    groups: Any,
    format: int = 0,
    exact: bool = False,
    frozen: Any = None,
) -> Producer:
    """``steps`` are the stride, the padding and the dilation."""
    images, result, axes = site.layout(input), site.result, len(kernel)
    require(len(images.sizes) == axes + 2, "it has no batch")
    steps = [
        list(x) * (axes // len(x)) if isinstance(x, (list, tuple)) else [x] * axes for x in steps
    ]
    numbers = groups, *kernel, *(x for each in steps for x in each)
    require(
        all(type(x) is int and x <= 1 << 20 for x in numbers),
        "its padding is a word, or a step is vast",
    )
    order, last = _order_of_images(result)
    bias = _bias(site, bias, result.sizes[1])

    def prepare(writer: Writer, node: Node, final: Layout) -> Any:
        conv = final, list(kernel), *steps, groups, last
        held = weight if frozen else _dense(writer, weight, order)
        return _C.layer_instruction, (
            _dense(writer, images, order),
            held,
            bias and _dense(writer, bias),
            conv,
            frozen,
            format,
            exact,
            None,
        )

    parts: Groups = (order[:-1], [1], []) if last else ([0], [1], order[2:])
    return Producer("convolution", result, parts, prepare, keeps_dtype=groups > 1 and not last)


def _stock_convolution(
    site: Site,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Producer:
    filters = site.layout(weight)
    return _convolution(
        site,
        input,
        filters,
        bias,
        filters.sizes[2:],
        (stride, padding, dilation),
        groups,
        _format_of(site),
    )


def _converted(site: Site, results: Any, index: Any) -> Producer | None:
    """The output among the three results of a converted layer's operator."""

    def rule(
        input: Node,
        weight: Node,
        bias: Any,
        input_scale: Any,
        weight_scale: Any,
        history: Any,
        fields: Any,
        geometry: Any,
        dtype: Any,
        copies: Any,
    ) -> Producer:
        settings, held = KernelSettings(*fields), site.layout(weight)
        require(
            DTYPES[settings.forward_format] in FLOAT_DTYPES,
            "fp8 takes its scales in a pass of its own",
        )
        rounding = settings.forward_format, bool(settings.exact)
        if name_of(results) == "mp._linear_forward":
            return _linear(site, input, held, bias, *rounding)
        conv = ConvGeometry.unflatten(geometry)
        require(not conv.transposed, "it is transposed")
        return _convolution(
            site, input, held, bias, held.sizes[2:], conv[-3:], conv.groups, *rounding
        )

    is_converted = name_of(results) in ("mp._linear_forward", "mp._convolution_forward")
    require(is_converted and index == 0 and len(results.users) == 1, "it has no rule")
    return apply(rule, results)


def _quantized(
    site: Site, input: Node, codes: Node, scales: Node, bias: Any, *rest: Any
) -> Producer:
    count = len(Scheme._fields)
    scheme, (options, _, *packed) = Scheme(*rest[:count]), rest[count:]
    held = site.layout(codes, WEIGHT_DTYPES)
    shape = tuple(*packed) or held.sizes
    same, transposed, groups, *steps = options or (0, 0, 1)
    require(not (same or transposed), "it is transposed, or its padding is a word")
    is_integer = multiplies_integers(
        torch.empty(shape, dtype=held.dtype, device="meta"), scheme, False, groups
    )
    if has_4_bits := is_int4(scheme, tuple(*packed)):
        is_integer = scheme.activations != UNROUNDED
    require(
        not packed or ((is_integer or has_4_bits) and held.sizes[0] == groups),
        "its codes are packed for another layer",
    )
    factors = _flat(site.layout(scales))
    frozen = factors, tuple(scheme), TYPE_CODES[held.dtype], is_integer, bool(packed)
    if not options:
        return _linear(site, input, _flat(held), bias, frozen=frozen)
    axes = len(shape) - 2
    order = (
        None
        if packed
        else [0, *range(2, axes + 2), 1]
        if is_integer
        else _order_of_images(site.result)[0]
    )
    parts: list[Any] = [steps[at * axes : (at + 1) * axes] for at in range(3)]
    return _convolution(
        site, input, _flat(held, order), bias, shape[2:], parts, groups, frozen=frozen
    )


RULES: dict[str, Callable[..., Any]] = {
    "linear": _stock_linear,
    "addmm": _addmm,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _stock_convolution),
    "getitem": _converted,
    **dict.fromkeys(FROZEN, _quantized),
}
