"""The general matrix product of the extension, on operands that know their format and scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixprec import _C


class Operand(NamedTuple):
    """Stands for ``round(tensor / scale) * scale``, or ``tensor * scale`` if it is fp8."""

    tensor: Tensor
    format: int  # an index into DTYPES
    scale: float = 1.0

    def transposed(self) -> "Operand":
        return Operand(self.tensor.mT, self.format, self.scale)


def multiply(a: Operand, b: Operand, bias: Tensor | None, output: Tensor, exact: bool) -> None:
    """``output = a @ b + bias``. The operands broadcast to the contiguous output."""
    if output.dim() > 2:
        batch = output.shape[:-2]
        a, b = (x._replace(tensor=x.tensor.expand(*batch, -1, -1)) for x in (a, b))
    _C.matmul(a, b, bias, output, 1.0, exact, torch.get_num_threads())
