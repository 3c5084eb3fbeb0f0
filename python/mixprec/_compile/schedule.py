"""Orders a graph's work into as few programs as it can, and fuses formulas on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from mixprec import _C
from mixprec._compile import formulas
from mixprec._compile.calls import CASTS, may_write, name_of, tensor_of, transform_change
from mixprec._compile.layouts import Buffer, Layout, Size, dense_layout, have_equal_sizes
from mixprec._compile.roles import Roles
from mixprec._compile.work import (
    Direct,
    Formula,
    Joined,
    Precomputed,
    Producer,
    Step,
    leaves,
    map_leaves,
)


@dataclass
class Segment:
    """The steps of one program."""

    steps: list[Step] = field(default_factory=list)
    results: dict[Node, None] = field(default_factory=dict)  # that it makes, in order
    written: dict[Node, None] = field(default_factory=dict)  # the inputs that it changes


class _Scheduler:
    """A call in stock runs before the open program, unless it has to come after it."""

    def __init__(self, graph: Graph, roles: Roles) -> None:
        self.order: list[Node | Segment] = []
        self.is_low_precision = any(name_of(node).startswith("mp._") for node in graph.nodes)
        self._roles = roles
        self._open = Segment()
        self._views: dict[Node, None] = {}  # that have to come after it
        self._lazy: dict[Node, Formula] = {}  # formulas that may become part of their user's
        self._keys: dict[tuple[Any, ...], int] = {}
        self._normed: set[Node] = set()
        self._writes = 0  # so far. Each outdates the rounded rows.

    def add(self, node: Node) -> None:
        roles = self._roles
        if node in roles.work:
            self._add_work(node, roles.work[node])
        elif node in roles.views and self._reads_open(node):
            self._views[node] = None
        elif node not in roles.absorbed:
            if node not in roles.views and self._must_wait(node):
                self._close()
            self.order.append(node)

    def _must_wait(self, node: Node) -> bool:
        # A program's results are made in the mode in which it runs.
        is_switch = transform_change(node) or "inference_mode" in getattr(
            node.target, "__name__", ""
        )
        if node.op == "output" or may_write(node) or is_switch:
            self._store_lazy()
            return True
        # Any tensor could share the memory of one that the program writes to.
        has_tensor = any(tensor_of(x) is not None for x in node.all_input_nodes)
        return self._reads_open(node) or (has_tensor and bool(self._open.written))

    def _reads_open(self, node: Node) -> bool:
        return any(x in self._open.results or x in self._views for x in node.all_input_nodes)

    def _close(self) -> None:
        for node, formula in list(self._lazy.items()):  # A buffer ends with its program.
            reads = self._reads(formula, self.layout(node))
            if any(isinstance(x, Layout) and isinstance(x.root, Buffer) for x in reads):
                self._store(node)
        if self._open.steps:
            self.order += [self._open, *self._views]
        self._open, self._views = Segment(), {}
        self._normed.clear()

    def _store_lazy(self) -> None:
        for node in list(self._lazy):
            self._store(node)
        self._writes += 1

    def _store(self, node: Node) -> None:
        self._write(self._lazy.pop(node), self.layout(node), node)
        self._open.results[node] = None

    def _add_work(self, node: Node, work: Any) -> None:
        if isinstance(work, Direct):
            self._open.steps.append(work.prepare(self))
            self._open.results[node] = None
            return
        target = self._roles.targets.get(node)
        result = target or self.layout(node)
        waiting = [x for x in self._lazy if x in node.all_input_nodes]
        while waiting and not self._can_write(
            self._resolve(work, result.sizes, False), result, target is not None
        ):
            self._store(waiting.pop(0))
        formula = self._resolve(work, result.sizes, True)
        for each in waiting:
            del self._lazy[each]
        if target is not None:
            self._store_lazy()
            self._write(formula, target, node)
            self._open.written[target.root] = None
            return
        self._lazy[node] = formula
        if not self._joins_its_user(node):
            self._store(node)

    def _reads(self, formula: Formula, result: Layout) -> list[Formula]:
        found = (x for piece, _ in formulas.pieces(formula, result) for x in leaves(piece))
        return [x for x in found if not isinstance(x, float)]

    def _can_write(self, formula: Formula, result: Layout, is_given: bool) -> bool:
        """A tensor that is given could share the memory of any that the graph did not make."""
        if not formulas.fits(formula, result):
            return False
        reads = self._reads(formula, result) if is_given else []
        return all(isinstance(x, Layout) and x.root in self._roles.work for x in reads)

    def _joins_its_user(self, node: Node) -> bool:
        if len(node.users) != 1 or (user := next(iter(node.users))) not in self._roles.work:
            return False
        # Such as x.bfloat16().float(), which is there to round.
        if (
            name_of(node) in CASTS
            and self.layout(node).dtype.itemsize < self.layout(user).dtype.itemsize
        ):
            return False
        work = self._roles.work[user]
        if isinstance(work, Joined):
            return any(part is node for _, part in work.parts)
        is_operand = not isinstance(work, Direct) and any(x is node for x in leaves(work))
        return is_operand and have_equal_sizes(self.layout(node), self.layout(user))

    def _resolve(self, formula: Formula, sizes: tuple[Size, ...], writes: bool) -> Formula:
        """With formulas or layouts of these sizes in place of nodes."""

        def resolve(leaf: Formula) -> Formula:
            if isinstance(leaf, Node):
                return self._lazy[leaf] if leaf in self._lazy else self.layout(leaf).expanded(sizes)
            if isinstance(leaf, Joined):
                before, after = sizes[: leaf.dim], sizes[leaf.dim + 1 :]
                return Joined(
                    leaf.dim,
                    tuple(
                        (size, self._resolve(part, (*before, size, *after), writes))
                        for size, part in leaf.parts
                    ),
                )
            if isinstance(leaf, Precomputed):
                room = dense_layout(Buffer(), torch.float32, leaf.sizes)
                if writes:
                    self._write(leaf.formula, room, None)
                return room.expanded(sizes)
            return leaf

        return map_leaves(formula, resolve)

    def _write(self, formula: Formula, result: Layout, node: Any) -> None:
        producer = formulas.producer_in(formula)
        if producer is not None and not formulas.fits(
            formula, result
        ):  # A norm's weight is strided.
            room = producer.layout._replace(root=Buffer())
            self._write(producer, room, None)
            formula, producer = map_leaves(formula, lambda x: room if x is producer else x), None
        for piece, part in formulas.pieces(formula, result):
            make, arguments = (
                (_C.pointwise_instruction, ())
                if producer is None
                else producer.prepare(self, node, part)
            )
            names = [producer.label] if producer else []
            label = " + ".join(names + formulas.describe(piece)) or "copy"
            self._open.steps.append(
                Step(label, make, (*arguments, formulas.fields(piece, part)), part)
            )

    def layout(self, node: Node) -> Layout:
        return self._roles.layouts[node]

    def copy(self, layout: Layout, order: list[int] | None = None) -> Layout:
        room = dense_layout(Buffer(), layout.dtype, layout.sizes, order)
        self._write(layout, room, None)
        return room

    def _integer_schemes(self, node: Node | None) -> Iterator[Any]:
        for user in node.users if node is not None else ():
            work = self._roles.work.get(user)
            if isinstance(work, Producer) and work.integer_input and work.integer_input[0] is node:
                yield work.integer_input[1]

    def _key(self, node: Node, scheme: Any) -> int:
        return self._keys.setdefault((node, scheme, self._writes), len(self._keys))

    def code_key(self, node: Node, scheme: Any) -> int | None:
        is_shared = node in self._normed or list(self._integer_schemes(node)).count(scheme) > 1
        return self._key(node, scheme) if is_shared else None

    def shared_codes(self, node: Node) -> tuple[int, Any] | None:
        for scheme in self._integer_schemes(node):
            self._normed.add(node)
            return self._key(node, scheme), scheme
        return None


def schedule(graph: Graph, roles: Roles) -> list[Node | Segment]:
    scheduler = _Scheduler(graph, roles)
    for node in graph.nodes:
        scheduler.add(node)
    return scheduler.order
