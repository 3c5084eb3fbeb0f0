"""Attention, as torch's function or as the one that stands for its spelled-out form."""

from typing import Any

import sympy
import torch

from mixprec import _C
from mixprec._compile.layouts import Layout, Size, are_equal
from mixprec._compile.rules.site import Site, require
from mixprec._compile.spellings import ATTENTIONS, arguments_of
from mixprec._compile.work import Direct, Step, Writer
from mixprec._core.numerics import DTYPES, FLOAT_DTYPES


def _as_heads(layout: Layout) -> Layout:
    return layout.expanded((1,) * (4 - len(layout.sizes)) + layout.sizes)


def _may_match(a: Size, b: Size) -> bool:
    """Whether neither is broadcast to the other. The kernel compares them when it runs."""

    def is_over_one(size: Size) -> bool:
        number, rest = sympy.sympify(size).as_coeff_Add()
        return bool(rest.is_Symbol and number >= 0) or bool(rest == 0 and number > 1)

    return are_equal(a, b) or (is_over_one(a) and is_over_one(b))


def _attention(site: Site, *args: Any, **kwargs: Any) -> Direct:
    require(found := arguments_of(site.node, ATTENTIONS), "its options vary")
    operands, mask, dropout_p, causal, scale, cap, format = found
    require(dropout_p == 0, "it has dropout")
    dims = len(site.result.sizes)
    require(
        2 <= dims <= 4 and all(len(site.layout(x).sizes) == dims for x in operands),
        "its operands' dimensions differ",
    )
    query, key, value = heads = [_as_heads(site.layout(x)) for x in operands]
    result = _as_heads(site.result)
    # Stock takes fewer heads only where they are grouped or broadcast, which is the same.
    pairs = (
        *zip(result.sizes[:3], query.sizes[:3], strict=True),
        *zip(key.sizes[:3], value.sizes[:3], strict=True),
        (key.sizes[0], query.sizes[0]),
    )
    require(
        all(_may_match(*pair) for pair in pairs) and result.has_adjacent_rows(),
        "an operand is broadcast",
    )
    if mask is not None:
        mask = site.layout(mask, (*FLOAT_DTYPES, torch.bool))
        require(
            0 < len(mask.sizes) <= 4 and _may_match(mask.sizes[-1], key.sizes[2]),
            "its mask is the same for all keys",
        )
        outer = zip(_as_heads(mask).sizes[:3], query.sizes[:3], strict=True)
        require(
            all(own == 1 or _may_match(own, size) for own, size in outer),
            "its mask may be broadcast",
        )
        require(mask.has_adjacent_rows() or mask.dtype is not torch.bool, "its mask is transposed")

    def prepare(writer: Writer) -> Step:
        def adjacent(layout: Layout) -> Layout:
            return layout if layout.has_adjacent_rows() else writer.copy(layout)

        terms = mask and _as_heads(adjacent(mask))
        if terms is not None:
            both = zip(terms.sizes, (*query.sizes[:3], key.sizes[2]), strict=True)
            terms = terms.expanded([whole if own == 1 else own for own, whole in both])
        # Whoever chose a format, or fp16, gets no coarser one.
        may_round = writer.is_low_precision and not format and result.dtype is not torch.float16
        rounding = DTYPES.index(format or result.dtype), may_round
        return Step(
            "attention",
            _C.attention_instruction,
            (*map(adjacent, heads), result, terms, scale, cap, causal, *rounding),
            result,
        )

    return Direct(prepare)


RULES = dict.fromkeys(ATTENTIONS, _attention)
