"""``einsum`` and ``tensordot`` as batched products. None leaves a call to stock."""

import math
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from mixprec._autocast.casts import output_dtype
from mixprec._core.numerics import Numerics
from mixprec._ops.matmul import matmul


def _parse_equation(equation: str, operands: list[Tensor]) -> tuple[list[str], str] | None:
    """A letter for each dimension of the operands and of the result."""
    if equation.count("...") * 3 != equation.count(".") or equation.count("-") > ("->" in equation):
        return None  # "..." or "->" is incomplete, or split by a space.
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        return None
    spare = "".join([letter for letter in ascii_letters if letter not in equation])
    under_dots = [
        x.dim() - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    if not arrow:
        once = [letter for letter in left if letter in ascii_letters and left.count(letter) == 1]
        result = "..." + "".join(sorted(once))
    dots = spare[: max(0, *under_dots)]
    terms = [
        t.replace("...", dots[len(dots) - n :], 1) for t, n in zip(terms, under_dots, strict=True)
    ]
    result, letters = result.replace("...", dots, 1), "".join(terms)
    if any(len(term) != x.dim() for term, x in zip(terms, operands, strict=True)):
        return None
    if any(letter not in ascii_letters for letter in letters):
        return None
    if any(letter not in letters or result.count(letter) > 1 for letter in result):
        return None
    return terms, result


def _select(letters: str, among: str, wanted: bool = True) -> str:
    """The distinct letters that are in ``among``, or else those that are not."""
    return "".join([x for x in dict.fromkeys(letters) if (x in among) == wanted])


def _arranged(x: Tensor, term: str, order: str) -> Tensor:
    """Takes diagonals, and sums in float32 over the letters that ``order`` lacks."""
    if term == order:
        return x
    return torch.einsum(f"{term}->{order}", x.float() if _select(term, order, False) else x)


def _contract(
    a: Tensor, left: str, b: Tensor, right: str, kept: str, numerics: Numerics, dtype: torch.dtype
) -> tuple[Tensor, str]:
    """One batched product that sums the shared letters not in ``kept``, and its own letters."""
    shared = _select(left, right)
    # The result's dimensions lie in memory as stock's do, since callers rely on that for `view`.
    batch, summed = _select(kept, shared), _select(shared, kept, False)
    rows, columns = (_select(kept, _select(term, shared, False)) for term in (left, right))
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[0]):
        a, left, rows, b, right, columns = b, right, columns, a, left, rows
    a, b = _arranged(a, left, batch + rows + summed), _arranged(b, right, batch + summed + columns)
    start = len(batch)
    a_split, b_split = start + len(rows), start + len(summed)
    row_sizes, column_sizes = a.shape[start:a_split], b.shape[b_split:]
    depths = a.shape[a_split:]
    if depths != b.shape[start:b_split]:
        depths = torch.broadcast_shapes(depths, b.shape[start:b_split])
        a, b = (
            a.expand(*a.shape[:a_split], *depths),
            b.expand(*b.shape[:start], *depths, *column_sizes),
        )
    a = a.reshape(*a.shape[:start], math.prod(row_sizes), math.prod(depths))
    b = b.reshape(*b.shape[:start], math.prod(depths), math.prod(column_sizes))
    product = matmul(a, b, numerics, dtype)
    shape = (*product.shape[:start], *row_sizes, *column_sizes)
    return product.reshape(shape), batch + rows + columns


def _has_long_sum(operands: list[Tensor], terms: list[str], wanted: str) -> bool:
    """False for outer and elementwise products, also if they sum over dimensions of size 1."""
    long = [
        {letter for letter, size in zip(term, x.shape, strict=True) if size > 1}
        for term, x in zip(terms, operands, strict=True)
    ]
    summed = _select("".join(terms), wanted, False)
    return max([0] + [sum([letter in letters for letters in long]) for letter in summed]) > 1


def einsum(numerics: Numerics, equation: str, *given: Any) -> Tensor | None:
    """Contracts from left to right. Like torch.autocast, it leaves outer products alone."""
    operands = list(given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given)
    if not isinstance(equation, str) or False in [isinstance(x, Tensor) for x in operands]:
        return None
    parsed = _parse_equation(equation, operands)
    if parsed is None or not _has_long_sum(operands, *parsed):
        return None
    terms, wanted = parsed
    result, term = operands[0], terms[0]
    for index in range(1, len(operands)):
        kept = wanted + "".join(terms[index + 1 :])
        dtype = output_dtype(operands[0]) if index == len(operands) - 1 else torch.float32
        result, term = _contract(result, term, operands[index], terms[index], kept, numerics, dtype)
    return _arranged(result, term, wanted)


def tensordot(numerics: Numerics, a: Tensor, b: Tensor, dims: Any = 2, *rest: Any) -> Tensor | None:
    if rest or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return None
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.dim(), b.dim()):
            return None
        dims = (list(range(-dims, 0)), list(range(dims)))
    if (
        not isinstance(dims, (list, tuple))
        or [type(d) in (list, tuple) for d in dims] != [True] * 2
    ):
        return None
    for own, x in zip(dims, (a, b), strict=True):
        if any(type(dim) is not int or not -x.dim() <= dim < x.dim() for dim in own):
            return None
        if len({dim % x.dim() for dim in own}) != len(dims[0]) or len(own) != len(dims[0]):
            return None
    left, right = ascii_letters[: a.dim()], list(ascii_letters[a.dim() : a.dim() + b.dim()])
    for own, other in zip(*dims, strict=True):
        right[other] = left[own]
    second = "".join(right)
    result = _select(left, second, False) + _select(second, left, False)
    return einsum(numerics, f"{left},{second}->{result}", a, b)
