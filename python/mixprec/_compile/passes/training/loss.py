"""Finds cross-entropy, and the head before it if nothing else reads the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from mixprec._compile.calls import (
    CASTS,
    FROZEN,
    apply,
    example_dtype,
    first_of,
    has_memory,
    is_number,
    name_of,
    tensor_of,
)
from mixprec._compile.layouts import are_equal
from mixprec._compile.passes.edits import can_join, operands, replace
from mixprec._compile.passes.training.formats import LINEARS
from mixprec._compile.passes.training.nodes import (
    are_alike,
    is_filled_float,
    needs_gradient,
    outside_transforms,
    shape_of,
)
from mixprec._ops.training.loss import Head, cross_entropy, head_loss

_HEADS = {"linear", *LINEARS, *(f"{name}_forward" for name in LINEARS), *FROZEN}
_WITH_NUMBERS = ("mul", "div", "tanh", "getitem")  # such as a soft cap
_RESHAPES = ("view", "reshape", "flatten", "contiguous")


def _options(
    input: Node,
    target: Node,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Any:
    labels = tensor_of(target)
    is_usual = (
        is_filled_float(input)
        and len(shape_of(input)) == 2
        and labels is not None
        and has_memory(labels)
        and (labels.dtype, labels.dim()) == (torch.int64, 1)
        and (weight, size_average, reduce) == (None, None, None)
        and reduction in ("mean", "sum", "none")
        and is_number(label_smoothing)
        and 0 <= label_smoothing <= 1
    )
    return (input, (target, ignore_index, label_smoothing), reduction) if is_usual else None


def _keeps_rows(node: Node) -> bool:
    """Whether it only reshapes or widens rows of logits."""
    source = first_of(node)
    if name_of(node) not in (*_RESHAPES, *CASTS) or not is_filled_float(source):
        return False
    is_exact = example_dtype(node) in (torch.float32, example_dtype(source))
    return is_exact and are_equal(shape_of(node)[-1], shape_of(source)[-1])


def _shift_of(node: Node) -> Any:
    """What it adds to whole rows, as a quantized head does. That changes no loss."""
    name = name_of(node)
    values, shift = operands(node, name, 2) if name in ("add", "add_") else (None, None)
    is_sum = is_filled_float(values) and is_filled_float(shift) and values is not shift
    return shift if is_sum and are_alike(shape_of(shift), [*shape_of(values)[:-1], 1]) else None


def _is_step(node: Node) -> bool:
    if name_of(node) == "getitem":  # The result of an operator that has several.
        return name_of(first_of(node)) in _HEADS and not is_filled_float(first_of(node))
    return name_of(node) in (*_WITH_NUMBERS, *CASTS) and node.all_input_nodes == [first_of(node)]


def _can_chunk(product: Node) -> bool:
    """Whether each row of its result depends on that row of its input alone."""
    input, *others = *product.args, *product.kwargs.values()
    if name_of(product) in FROZEN:
        return not product.args[9]  # A convolution has options.
    dims = [len(shape_of(x)) for x in others if is_filled_float(x)]  # of the weight and the bias
    return input not in others and (name_of(product) != "linear" or dims in ([2], [2, 1]))


def _head_of(logits: Node) -> tuple[list[Node], list[Node]] | None:
    """All calls from the logits back to their product, and those among them that have to run."""
    path, steps, node = [], [], logits  # type: ignore[var-annotated]
    while isinstance(node, Node) and len(node.users) == 1:
        # Gradients are taken before the mean and a loss scale apply, which fp16 has no range for.
        if torch.float16 in map(example_dtype, (node, *node.all_input_nodes)):
            break
        path.append(node)
        if name_of(node) in _HEADS:
            return (path, [*steps, node]) if _can_chunk(node) else None
        # The kernel widens by itself, but a later step must see the wider values.
        is_skipped = _keeps_rows(node) and (
            not steps or example_dtype(node) is example_dtype(first_of(node))
        )
        if not (is_skipped or (not steps and _shift_of(node))):
            if not _is_step(node):
                break
            steps.append(node)
        node = first_of(node)
    return None


def _extract(steps: list[Node]) -> tuple[GraphModule, list[Node]]:
    """A function of some rows and of the product's other operands, which it also returns."""
    graph, product = Graph(), steps[-1]
    others = list(dict.fromkeys(x for x in product.all_input_nodes if x is not first_of(product)))
    value = graph.placeholder("rows")
    given = {x: graph.placeholder(x.name) for x in others}
    for step in reversed(steps):
        value = graph.node_copy(step, lambda x, rows=value: given.get(x, rows))  # type: ignore[misc]
    graph.output(value)
    return GraphModule({}, graph), others


def _find_loss(node: Node, logits: Node, target: tuple[Any, ...], reduction: str) -> None:
    dtype, classes = example_dtype(node), shape_of(logits)[-1]
    found = _head_of(logits) if reduction != "none" and isinstance(classes, int) else None
    if found and all(map(can_join, found[0], [node, *found[0]])):
        path, steps = found
        module, others = _extract(steps)
        head = Head(module.forward, classes, any(name_of(x) == "tanh" for x in steps))

        def loss_of_head(shifts: list[torch.Tensor], *arguments: Any) -> torch.Tensor:
            return head_loss(*arguments, head=head, dtype=dtype, shifts=shifts)  # type: ignore[arg-type,misc]

        shifts = [shift for shift in map(_shift_of, path) if shift]
        replace(node, loss_of_head, shifts, first_of(path[-1]), tuple(others), target, reduction)
        for each in path:
            node.graph.erase_node(each)
    elif needs_gradient(logits):
        while _keeps_rows(logits) and can_join(logits, node):
            logits = first_of(logits)
        replace(node, cross_entropy, logits, target, reduction, dtype=dtype)


def run(graph: Graph) -> None:
    for node in outside_transforms(graph):
        if node.target is F.cross_entropy and (found := apply(_options, node)):
            _find_loss(node, *found)
