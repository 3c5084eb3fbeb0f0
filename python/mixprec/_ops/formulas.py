"""Formulas that the extension evaluates value by value, in fp32 and in one pass."""

from enum import IntEnum

import torch
from torch import Tensor

from mixprec import _C

OPERAND, PRODUCED, CONSTANT, FUNCTION = range(4)  # the kinds of terms, as in csrc/ops/pointwise.h


class Function(IntEnum):
    """As mp_function, in the C header."""

    ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(6)
    RSQRT, SIGMOID, TANH, SILU, GELU, GELU_TANH = range(6, 12)
    SILU_SLOPE, GELU_SLOPE, GELU_TANH_SLOPE = range(12, 15)


def evaluate(result: Tensor, *postfix: Tensor | Function | float) -> Tensor:
    """Fills ``result``, to whose shape the tensors are broadcast."""
    terms: list[tuple[int, int, float]] = []
    operands: list[Tensor] = []
    for term in postfix:
        if isinstance(term, Tensor):
            terms.append((OPERAND, len(operands), 0.0))
            operands.append(term.resolve_neg().expand(result.shape))
        else:
            terms.append(
                (FUNCTION, term, 0.0) if isinstance(term, Function) else (CONSTANT, 0, term)
            )
    _C.evaluate(terms, operands, result, torch.get_num_threads())
    return result
