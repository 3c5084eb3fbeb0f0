"""Chooses the formats of the values between fused operators, and of those that they keep."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from mixprec._compile.calls import CASTS, VIEWS, example_dtype, is_idle_dropout, name_of, tensor_of
from mixprec._core.numerics import KernelSettings
from mixprec._ops.autograd import WITHOUT_DISPATCHER

LINEARS = ("mp._linear", "mp._linear_delayed", "mp._block_linear", "mp._int8_linear")
_PRODUCTS = (*LINEARS, "mp._convolution", "mp._convolution_delayed")
_FROZEN = ("mp._frozen", "mp._frozen_packed")
_SETTINGS, _DTYPE, _FROZEN_OPTIONS, _FROZEN_DTYPE = 6, 8, 9, 10  # places among their arguments
_ATTENTION_OPTIONS = 5
# With the places of the operands that may be bf16. A residual is not one of them.
_FUSED = {
    "mp.activate": 2,
    "mp.rotate": 1,
    "mp.attention": 3,
    "mp.dropout": 1,
    "mp.normalize_batch": 1,
}
_NARROWED = ("mp.activate", "mp.rotate", "mp.attention", "mp.normalize", "mp.normalize_batch")


def _format_of(node: Node) -> torch.dtype | None:
    """What a layer keeps its input in. An int8 one counts as bf16."""
    if name_of(node) in _FROZEN and not node.args[_FROZEN_OPTIONS]:
        return torch.bfloat16
    if name_of(node) not in _PRODUCTS:
        return None
    dtype = KernelSettings(*node.args[_SETTINGS]).copy_dtype()  # type: ignore[misc]
    return torch.float8_e4m3fn if dtype.itemsize == 1 else dtype


def _rounds_to_bf16(node: Node) -> bool:
    """Or to less."""
    if name_of(node) == "mp.attention":
        return node.args[_ATTENTION_OPTIONS][-1] is torch.bfloat16  # type: ignore[index]
    return _format_of(node) not in (None, torch.float16)


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each call that reads its values, with the view that it is given."""
    for user in node.users:
        name = name_of(user)
        only_moves = (
            name in VIEWS - CASTS - {"detach"} or name == "contiguous" or is_idle_dropout(user)
        )
        if only_moves and user.args[0] is node and example_dtype(user) is example_dtype(node):
            yield from _readers(user)
        else:
            yield user, node


def is_rounded_next(node: Node) -> bool:
    """Layers that were left in fp32 keep what lies around them in fp32 too."""
    return any(_rounds_to_bf16(reader) for reader, _ in _readers(node))


def _takes_bf16(reader: Node, operand: Node) -> bool:
    count = _FUSED.get(name_of(reader), int(_rounds_to_bf16(reader)))
    return operand in reader.args[:count] and operand not in reader.args[count:]


def _narrow(node: Node) -> None:
    name = name_of(node)
    if name in _NARROWED:
        node.update_kwarg("dtype", torch.bfloat16)
    elif _format_of(node) is not None:
        node.update_arg(_DTYPE if name in _PRODUCTS else _FROZEN_DTYPE, torch.bfloat16)


def run(graph: Graph) -> None:
    for node in graph.nodes:
        if (tensor := tensor_of(node)) is None or not tensor.requires_grad:
            continue
        readers = list(_readers(node))
        if "kept" in node.kwargs and name_of(node) in _NARROWED:
            formats = {_format_of(reader) for reader, _ in readers} - {None, torch.float16}
            if formats:
                node.update_kwarg("kept", max(formats, key=lambda x: x.itemsize))  # type: ignore[union-attr]
        is_wanted = _rounds_to_bf16(node) or is_rounded_next(node)
        if is_wanted and tensor.dtype is torch.float32 and all(_takes_bf16(*x) for x in readers):
            _narrow(node)


def skip_dispatcher(graph: Graph) -> None:
    """Last of all, since no pass knows the products afterwards."""
    for node in graph.nodes:
        node.target = WITHOUT_DISPATCHER.get(name_of(node), node.target)
