"""What a program does for a node: a formula, or a step of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.fx import Node

from mixprec._compile.layouts import Layout, Size
from mixprec._ops.formulas import Function


class Unsupported(Exception):
    """The node stays in stock, for the reason given."""


class Step(NamedTuple):
    """One instruction. Its arguments hold layouts where the extension takes indices of views."""

    label: str
    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Layout


class Writer(Protocol):
    """What steps are written with."""

    is_low_precision: bool  # whether the graph has layers that round

    def copy(self, layout: Layout, order: list[int] | None = None) -> Layout:
        """In a new buffer, dense in that order."""

    def code_key(self, node: Node, scheme: Any) -> int | None:
        """Under which integer products share the node's rounded rows, if they should."""

    def shared_codes(self, node: Node) -> tuple[int, Any] | None:
        """The key and the scheme of the first integer product that reads the node."""


# A formula is one of the following, a float, a Layout, or a Node that stands for its result.
Formula = Any


# The outer dimensions, those of the channels, and the inner ones, in the order of memory.
Groups = tuple[list[int], list[int], list[int]]


class Apply(NamedTuple):
    function: Function
    operands: tuple[Formula, ...]


class Joined(NamedTuple):
    """Formulas side by side along a dimension, each with its size there."""

    dim: int
    parts: tuple[tuple[Size, Formula], ...]


class Precomputed(NamedTuple):
    """A small formula, which is evaluated once and then broadcast."""

    formula: Formula
    sizes: tuple[Size, ...]


@dataclass(eq=False)
class Producer:
    """A layer or a norm, which hands its values to a formula while they are in the cache."""

    label: str
    layout: Layout  # that it would give them
    groups: Groups
    # (writer, the final result's node, its layout) -> the maker, and its arguments but the formula
    prepare: Callable[[Writer, Node, Layout], tuple[Callable[..., Any], tuple[Any, ...]]]
    integer_input: tuple[Node, Any] | None = None  # an integer Linear's input, and its scheme
    keeps_dtype: bool = False  # whether its values may pass through the result's memory


class Direct(NamedTuple):
    """A step that takes no formula."""

    prepare: Callable[[Writer], Step]


def leaves(formula: Formula) -> Iterator[Formula]:
    """It does not look into what is joined."""
    if isinstance(formula, Apply):
        for operand in formula.operands:
            yield from leaves(operand)
    else:
        yield formula


def map_leaves(formula: Formula, function: Callable[[Formula], Formula]) -> Formula:
    if isinstance(formula, Apply):
        return Apply(
            formula.function, tuple(map_leaves(each, function) for each in formula.operands)
        )
    return function(formula)
