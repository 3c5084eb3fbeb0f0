"""Gives a list of steps its buffers and its parameters, and runs it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.fx import Node

from mixprec import _C
from mixprec._compile import timing
from mixprec._compile.layouts import TYPE_CODES, Layout, Size, evaluator
from mixprec._compile.roles import Roles
from mixprec._compile.schedule import Segment
from mixprec._compile.work import Step
from mixprec._core.state import thread
from mixprec._ops.recycling import recycled


def _map_layouts(value: Any, function: Callable[[Layout], Any]) -> Any:
    if isinstance(value, Layout):
        return function(value)
    if isinstance(value, (tuple, list)):
        return tuple(_map_layouts(each, function) for each in value)
    return value


def roots_of(step: Step) -> list[Any]:
    roots: list[Any] = []
    _map_layouts(step.arguments, lambda layout: roots.append(layout.root))
    return roots


def _share_buffers(steps: list[Step], tensors: list[Node]) -> dict[Any, int]:
    """Each root's buffer. One that is no longer read is used again, best at the same size."""
    buffers: dict[Any, int] = {node: index for index, node in enumerate(tensors)}
    last_use = {root: at for at, step in enumerate(steps) for root in roots_of(step)}
    sizes: dict[int, Size] = {}
    free: list[int] = []
    for at, step in enumerate(steps):
        if (root := step.result.root) not in buffers:
            size = math.prod(step.result.sizes) * step.result.dtype.itemsize
            free.sort(key=lambda buffer, size=size: sizes[buffer] == size)  # type: ignore[misc]
            buffers[root] = free.pop() if free else len(tensors) + len(sizes)
            sizes[buffers[root]] = size
        ended = {buffers[root] for root in roots_of(step) if last_use[root] == at}
        free += sorted(buffer for buffer in ended if buffer >= len(tensors))
    return buffers


class Program:
    def __init__(self, segment: Segment, outputs: list[Node], roles: Roles) -> None:
        roots = dict.fromkeys(root for step in segment.steps for root in roots_of(step))
        read = [x for x in roots if isinstance(x, Node) and x not in segment.results]
        # Dynamo guards the layouts of the graph's own inputs.
        self.inputs = sorted(read, key=lambda node: node.op != "placeholder")
        self._labels = [step.label for step in segment.steps]
        self._written = [self.inputs.index(node) for node in segment.written]
        tensors = self.inputs + outputs
        buffers = _share_buffers(segment.steps, tensors)
        self._parameters: dict[Size, int] = {}
        layouts = [roles.layouts[node] for node in tensors]
        references = [self._reference(layout, buffers) for layout in layouts]
        indices: dict[Any, int] = {}

        def index_of(layout: Layout) -> int:
            reference = self._reference(layout, buffers)
            if reference not in indices:
                indices[reference] = len(references)
                references.append(reference)
            return indices[reference]

        instructions = [
            step.make(*_map_layouts(step.arguments, index_of)) for step in segment.steps
        ]
        guarded = sum(node.op == "placeholder" for node in self.inputs)
        self._native = _C.Program(len(tensors), guarded, references, instructions)
        self._layouts = [
            (self._numbers(x.sizes), self._numbers(x.strides), x.dtype) for x in layouts
        ]
        self._evaluate = evaluator(list(roles.symbols), list(self._parameters))
        self._like = torch.empty(0, dtype=torch.float32, device="cpu")

    def _numbers(self, sizes: tuple[Size, ...]) -> tuple[int, ...]:
        """As the extension takes them: -1 - i stands for parameter i."""
        return tuple(
            int(x)
            if isinstance(x, int) or x.is_Integer
            else -1 - self._parameters.setdefault(x, len(self._parameters))
            for x in sizes
        )

    def _reference(self, layout: Layout, buffers: dict[Any, int]) -> tuple[Any, ...]:
        root, dtype, sizes, strides, offset = layout
        if dtype is torch.int64:
            sizes, strides, offset = (*sizes, 2), (*(2 * x for x in strides), 1), 2 * offset
        return (
            buffers[root],
            TYPE_CODES[dtype],
            *self._numbers((offset,)),
            self._numbers(sizes),
            self._numbers(strides),
        )

    def _new_tensor(self, index: int, parameters: list[int]) -> Tensor:
        *numbers, dtype = self._layouts[index]
        sizes, strides = ([x if x >= 0 else parameters[-1 - x] for x in each] for each in numbers)
        return recycled(torch.empty_strided(sizes, strides, dtype=dtype, device="cpu"))

    def run(self, sizes: tuple[int, ...], inputs: tuple[Tensor, ...]) -> list[Tensor]:
        parameters = self._evaluate(*sizes)
        outputs = [
            self._new_tensor(at, parameters) for at in range(len(inputs), len(self._layouts))
        ]
        tensors, exact = (*inputs, *outputs), thread.state.exact
        restrided, parts = None, timing.current.parts
        seconds: list[float] | None = None if parts is None else []
        while (
            at := self._native.run(
                parameters, tensors, self._like, exact, get_num_threads(), seconds
            )
        ) is not None:
            # A stock kernel may choose other strides than the fake one did.
            room = self._new_tensor(at, parameters)
            if (
                at == restrided
                or at in self._written
                or (room.shape, room.dtype) != (tensors[at].shape, tensors[at].dtype)
            ):
                raise RuntimeError(f"{self.inputs[at].name} is not the tensor that was captured")
            tensors, restrided = (*tensors[:at], room.copy_(tensors[at]), *tensors[at + 1 :]), at
        if parts is not None and seconds is not None:
            parts += (
                timing.Part(label, None, each)
                for label, each in zip(self._labels, seconds, strict=True)
            )
        if self._written:
            torch.autograd.graph.increment_version([inputs[at] for at in self._written])
        return outputs
