"""``mm``, ``addmm`` and their relatives, each read as ``beta * addend + alpha * (a @ b)``."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mixprec._ops.checks import broadcasts_to


class Signature(NamedTuple):
    """The operands that an operator takes."""

    dims: tuple[int, int]  # of the two factors
    has_addend: bool = False  # which then comes first
    sums_batch: bool = False


MM_FAMILY = {
    "mm": Signature((2, 2)),
    "bmm": Signature((3, 3)),
    "mv": Signature((2, 1)),
    "dot": Signature((1, 1)),
    "addmm": Signature((2, 2), has_addend=True),
    "baddbmm": Signature((3, 3), has_addend=True),
    "addbmm": Signature((3, 3), has_addend=True, sums_batch=True),
    "addmv": Signature((2, 1), has_addend=True),
}


class Terms(NamedTuple):
    """One call's operands. The addend broadcasts to ``shape``, which is that of ``a @ b``."""

    addend: Tensor | None
    a: Tensor
    b: Tensor
    shape: tuple[int, ...]
    is_bias: bool  # whether the addend is one row, which the kernels can add themselves


def decode(signature: Signature, operands: Sequence[Tensor]) -> Terms | None:
    """None if the operands' number or shapes do not fit, which is for stock to report."""
    if len(operands) != (3 if signature.has_addend else 2):
        return None
    a, b = operands[-2], operands[-1]
    left, right = a.shape, b.shape
    if (len(left), len(right)) != signature.dims:
        return None
    shape: tuple[int, ...]
    if len(right) == 2:
        fits, shape = left[1] == right[0], (left[0], right[1])
    elif len(right) == 3:
        fits, shape = left[2] == right[1] and left[0] == right[0], (left[0], left[1], right[2])
    else:
        fits, shape = left[-1] == right[0], (*left[:-1],)
    if not fits:
        return None
    if signature.sums_batch:  # The batch becomes part of one longer sum.
        a, b, shape = a.transpose(0, 1).flatten(1), b.flatten(0, 1), shape[1:]
    if not signature.has_addend:
        return Terms(None, a, b, shape, False)
    addend = operands[0]
    is_bias = addend.shape == shape[-1:]
    if not is_bias and not broadcasts_to(addend.shape, shape):
        return None
    return Terms(addend, a, b, shape, is_bias)
