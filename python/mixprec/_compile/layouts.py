"""Where a value lies in memory. Sizes, strides and offsets are integers or SymPy expressions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from mixprec._core.numerics import DTYPES
from mixprec._torch.capture import expression_of

Size = Any
MAX_DIMS = 6
# As mp_dtype, in the C header.
TYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)} | {
    torch.int8: 5,
    torch.bool: 5,
    torch.int32: 7,
    torch.int64: 7,
}

# In Python, the operators and the functions that torch builds sizes with.
_OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "Pow": "**",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "PythonMod": "%",
    "Mod": "%",
}
_FUNCTIONS = {"Max": "max", "Min": "min"}


class Buffer:
    """Memory that only a program sees."""


class Layout(NamedTuple):
    root: Any  # the node whose result starts that memory, or a Buffer
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def expanded(self, sizes: Sequence[Size]) -> "Layout":
        new = len(sizes) - len(self.sizes)
        # A size such as n // 7 may turn out to be 1, and is then broadcast too.
        kept = (
            0
            if own == 1
            else stride
            if are_equal(own, size)
            else stride * sympy.Min(1, sympy.Max(0, own - 1))
            for own, stride, size in zip(self.sizes, self.strides, sizes[new:], strict=True)
        )
        return self._replace(sizes=tuple(sizes), strides=(0,) * new + tuple(kept))

    def narrowed(self, dim: int, start: Size, size: Size) -> "Layout":
        sizes = (*self.sizes[:dim], size, *self.sizes[dim + 1 :])
        return self._replace(sizes=sizes, offset=self.offset + start * self.strides[dim])

    def merged(self, *groups: Sequence[int]) -> "Layout | None":
        """With a dimension for each group of them, if no copy is needed for that."""
        sizes, strides = [], []
        for group in groups:
            size, stride = 1, 1
            for dim in reversed([dim for dim in group if self.sizes[dim] != 1]):
                if size == 1:
                    stride = self.strides[dim]
                elif not are_equal(self.strides[dim], size * stride):
                    return None
                size *= self.sizes[dim]
            sizes.append(size)
            strides.append(stride)
        return self._replace(sizes=tuple(sizes), strides=tuple(strides))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """With its dimensions in that order, the outermost first."""
        flat = self.merged(range(len(self.sizes)) if order is None else order)
        return flat is not None and flat.strides == (1,)

    def has_adjacent_rows(self) -> bool:
        return self.sizes[-1] == 1 or self.strides[-1] == 1

    def dense_order(self) -> list[int] | None:
        """The order of dimensions in which it is dense."""
        order, stride = [], 1
        rest = [dim for dim, size in enumerate(self.sizes) if size != 1]
        while rest:
            dim = next((dim for dim in rest if are_equal(self.strides[dim], stride)), None)
            if dim is None:
                return None
            rest.remove(dim)
            order.append(dim)
            stride *= self.sizes[dim]
        return [dim for dim, size in enumerate(self.sizes) if size == 1] + order[::-1]


def dense_layout(
    root: Any, dtype: torch.dtype, sizes: Sequence[Size], order: Sequence[int] | None = None
) -> Layout:
    order = list(range(len(sizes)) if order is None else order)
    strides = [
        math.prod(sizes[inner] for inner in order[order.index(dim) + 1 :])
        for dim in range(len(sizes))
    ]
    return Layout(root, dtype, tuple(sizes), tuple(strides))


@functools.lru_cache(4096)
def are_equal(a: Size, b: Size) -> bool:
    return bool(a == b or sympy.expand(a - b) == 0)


def have_equal_sizes(a: Layout, b: Layout) -> bool:
    return len(a.sizes) == len(b.sizes) and all(map(are_equal, a.sizes, b.sizes))


def have_equal_strides(a: Layout, b: Layout) -> bool:
    return all(
        size == 1 or are_equal(x, y)
        for size, x, y in zip(a.sizes, a.strides, b.strides, strict=True)
    )


@functools.lru_cache(4096)
def _without_floors(stride: Size, sizes: tuple[Size, ...]) -> Size:
    """torch counts a size of 0 as 1 in strides, but an empty tensor's strides do not matter."""
    if isinstance(stride, int):
        return stride

    def is_floor(x: Size) -> bool:
        return type(x).__name__ == "Max" and any(set(x.args) == {1, size} for size in sizes)

    return stride.replace(is_floor, lambda x: math.prod(x.args))


@functools.lru_cache(4096)
def can_evaluate(size: Size, symbols: frozenset[Any]) -> bool:
    if isinstance(size, int) or size.is_Integer or size in symbols:
        return True
    is_known = type(size).__name__ in _OPERATORS | _FUNCTIONS and (
        not size.is_Pow or size.exp.is_positive
    )
    return bool(is_known) and all(can_evaluate(each, symbols) for each in size.args)


def strides_of(tensor: torch.Tensor) -> Layout:
    """With no place in memory."""
    sizes = tuple(map(expression_of, tensor.shape))
    strides = tuple(_without_floors(expression_of(stride), sizes) for stride in tensor.stride())
    return Layout(None, tensor.dtype, sizes, strides)


def layout_of(
    tensor: torch.Tensor, root: Any, offset: Size, symbols: frozenset[Any]
) -> Layout | None:
    """None if a size cannot be had from the graph's ``symbols``."""
    layout = strides_of(tensor)._replace(root=root, offset=offset)
    is_known = all(can_evaluate(x, symbols) for x in (*layout.sizes, *layout.strides, offset))
    return layout if is_known and len(layout.sizes) < MAX_DIMS else None


def evaluator(symbols: Sequence[Any], sizes: Sequence[Size]) -> Callable[..., list[int]]:
    """A function from the symbols' values to those of the sizes."""
    names = {symbol: f"s{index}" for index, symbol in enumerate(symbols)}

    # SymPy's own printer does not know the precedence of torch's functions.
    def source(size: Size) -> str:
        if size in names or size.is_Integer:
            return names.get(size) or f"({size})"
        kind, parts = type(size).__name__, map(source, size.args)
        return (
            f"({_OPERATORS[kind].join(parts)})"
            if kind in _OPERATORS
            else f"{_FUNCTIONS[kind]}({', '.join(parts)})"
        )

    return eval(f"lambda {', '.join(names.values())}: [{', '.join(map(source, sizes))}]")
