"""Norms and embeddings, which work row by row."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mixprec import _C
from mixprec._compile.layouts import Layout
from mixprec._compile.rules.pointwise import combined
from mixprec._compile.rules.site import Site, require
from mixprec._compile.spellings import NORMS, arguments_of
from mixprec._compile.work import Direct, Formula, Producer, Step, Writer
from mixprec._core.numerics import DTYPES
from mixprec._ops.formulas import Function


def _norm(site: Site, *args: Any, **kwargs: Any) -> Formula:
    require(found := arguments_of(site.node, NORMS), "its shape or its epsilon varies")
    input, dims, weight, bias, eps, centres = found
    values, result = site.layout(input), site.result
    inner = list(range(len(result.sizes) - dims, len(result.sizes)))
    outer = [dim for dim in result.dense_order() or () if dim not in inner]
    require(
        dims > 0 and len(outer) + dims == len(result.sizes) and result.is_dense(outer + inner),
        "its rows are not adjacent",
    )

    def prepare(writer: Writer, node: Node, final: Layout) -> Any:
        rows = values.merged(outer, inner)
        if rows is None or not rows.has_adjacent_rows():
            rows = writer.copy(values, outer + inner).merged(outer, inner)
        codes = writer.shared_codes(node) if dims == 1 and final.is_dense() else None
        return _C.norm_instruction, (rows, centres, eps, codes)

    formula: Formula = Producer(
        "layer_norm" if centres else "rms_norm", result, (outer, inner, []), prepare
    )
    for function, operand in (Function.MULTIPLY, weight), (Function.ADD, bias):
        if operand is not None:
            formula = combined(function, formula, site.layout(operand).expanded(result.sizes))
    return formula


def _embedding(
    site: Site,
    input: Node,
    weight: Node,
    padding_idx: Any = None,
    max_norm: Any = None,
    *rest: Any,
    **options: Any,
) -> Direct:
    require(site.node.target is F.embedding and max_norm is None, "it may change its weight")
    table = site.layout(weight, (*DTYPES, torch.int8))
    return _lookup(site, input, table)


def _packed_embedding(site: Site, rows: Node, packed: Node, shape: Any) -> Direct:
    panels = site.layout(packed, (torch.int8,))
    require(panels.is_dense() and panels.sizes[0] == 1, "its panels are not contiguous")
    return _lookup(site, rows, panels.merged([0, 1], [2], [3, 4]))


def _lookup(site: Site, input: Node, table: Any) -> Direct:
    indices, dims = site.layout(input, (torch.int32, torch.int64)), len(site.result.sizes)
    rows = site.result.merged(range(dims - 1), [dims - 1])
    require(
        table.has_adjacent_rows() and site.result.is_dense() and table.dtype is site.result.dtype,
        "its rows are not contiguous",
    )
    if indices.dtype is torch.int32:  # An int64 gets that dimension for its two words.
        indices = indices._replace(sizes=(*indices.sizes, 1), strides=(*indices.strides, 1))
    return Direct(
        lambda _: Step("embedding", _C.lookup_instruction, (indices, table, rows), site.result)
    )


RULES: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "mp._packed_embedding": _packed_embedding,
    **dict.fromkeys(NORMS, _norm),
}
