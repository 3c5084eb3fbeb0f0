"""What a rule knows of its call."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mixprec._compile.layouts import Layout
from mixprec._compile.work import Unsupported
from mixprec._core.numerics import FLOAT_DTYPES


class Site(NamedTuple):
    node: Node
    result: Layout
    layouts: dict[Node, Layout]

    def layout(self, value: Any, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> Layout:
        if not isinstance(value, Node) or value not in self.layouts:
            raise Unsupported("an operand is no dense tensor of a known size")
        require(self.layouts[value].dtype in dtypes, f"an operand is {self.layouts[value].dtype}")
        return self.layouts[value]


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)
