"""Turns a formula on layouts into what the extension evaluates."""

from collections.abc import Iterator
from typing import Any

from mixprec._compile.layouts import Layout, Size, have_equal_strides
from mixprec._compile.work import Apply, Formula, Joined, Producer, leaves, map_leaves
from mixprec._ops.formulas import CONSTANT, FUNCTION, OPERAND, PRODUCED, Function

# As in csrc/ops/pointwise.h.
_MAX_OPERANDS, _MAX_PENDING = 8, 6
_MAX_TERMS = 48  # An operand that is used twice is computed twice.


def narrowed(formula: Formula, dim: int, start: Size, size: Size) -> Formula:
    return map_leaves(
        formula, lambda x: x.narrowed(dim, start, size) if isinstance(x, Layout) else x
    )


def pieces(formula: Formula, result: Layout) -> Iterator[tuple[Formula, Layout]]:
    """Cut where it joins formulas. That is how a rotary embedding needs no step of its own."""
    joined = next((x for x in leaves(formula) if isinstance(x, Joined)), None)
    if joined is None:
        yield formula, result
        return
    start = 0
    for size, part in joined.parts:
        rest = narrowed(formula, joined.dim, start, size)
        whole = map_leaves(rest, lambda x, part=part: part if x is joined else x)  # type: ignore[misc]
        yield from pieces(whole, result.narrowed(joined.dim, start, size))
        start += size


def producer_in(formula: Formula) -> Producer | None:
    return next((x for x in leaves(formula) if isinstance(x, Producer)), None)


def _pending(formula: Formula) -> int:
    if not isinstance(formula, Apply):
        return 1
    return max(at + _pending(each) for at, each in enumerate(formula.operands))


def fits(formula: Formula, result: Layout) -> bool:
    """Whether it can be evaluated into that result, without storing any part of it first."""
    if len({id(x) for x in leaves(formula) if isinstance(x, (Joined, Producer))}) > 1:
        return False
    for piece, _ in pieces(formula, result):
        found = list(leaves(piece))
        operands = {x for x in found if isinstance(x, Layout)}
        if (
            len(operands) > _MAX_OPERANDS
            or _pending(piece) > _MAX_PENDING
            or len(found) > _MAX_TERMS
        ):
            return False
        if (producer := producer_in(piece)) is not None:
            if piece is not formula or not have_equal_strides(result, producer.layout):
                return False
            if producer.keeps_dtype and result.dtype is not producer.layout.dtype:
                return False
            if any(x.merged(*producer.groups) is None for x in operands):
                return False
    return True


def _is_broadcast(formula: Formula) -> bool:
    return isinstance(formula, float) or (isinstance(formula, Layout) and 0 in formula.strides)


def fields(formula: Formula, result: Layout) -> tuple[Any, ...]:
    """The result, the operands and the terms."""
    operands: dict[Layout, int] = {}

    def terms(part: Formula) -> Iterator[tuple[int, int, float]]:
        if isinstance(part, Apply):
            # Only the second operand is broadcast for free.
            swaps = (
                part.function in (Function.ADD, Function.MULTIPLY)
                and _is_broadcast(part.operands[0])
                and not isinstance(part.operands[1], Apply)
            )
            for operand in part.operands[:: -1 if swaps else 1]:
                yield from terms(operand)
            yield FUNCTION, part.function, 0.0
        elif isinstance(part, Layout):
            yield OPERAND, operands.setdefault(part, len(operands)), 0.0
        else:
            yield (PRODUCED, 0, 0.0) if isinstance(part, Producer) else (CONSTANT, 0, part)

    listed = list(terms(formula))
    views: list[Any] = [result, *operands]
    if (producer := producer_in(formula)) is not None:
        views = [view.merged(*producer.groups) for view in views]
    return views[0], views[1:], listed


def describe(formula: Formula) -> list[str]:
    """The functions, in the order in which they are applied."""
    if not isinstance(formula, Apply):
        return []
    return [
        *(name for each in formula.operands for name in describe(each)),
        formula.function.name.lower(),
    ]
