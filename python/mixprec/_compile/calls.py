"""What a graph's nodes call, whether it is spelled as a function, a method or an operator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixprec._torch.capture import example_of, expression_of
from mixprec._torch.tracing import FakeTensor

_Result = TypeVar("_Result")
_SHIFT, _SHARES = "mixprec_shift", "mixprec_shares"

# A function of the same name from anywhere else may do anything.
_KNOWN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "_operator",
    "builtins",
)
_SYNONYMS = {
    "multiply": "mul", "subtract": "sub", "truediv": "div", "divide": "div", "true_divide": "div",
    "negative": "neg", "concat": "cat", "concatenate": "cat", "clip": "clamp", "bmm": "matmul",
    "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_",
}  # fmt: skip

# Dynamo in torch 2.9 records the operators that an export has.
FROZEN_PACKED = ("mp._frozen_packed", "mp._frozen_packed_forward")
FROZEN = ("mp._frozen", "mp._frozen_forward", *FROZEN_PACKED)
CASTS = frozenset(("to", "float", "bfloat16", "half", "type", "type_as", "contiguous"))
# They change nothing, and are views where they share their first argument's memory.
VIEWS = CASTS | {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("t", "transpose", "permute", "movedim", "swapaxes", "expand", "expand_as", "detach"),
    *("getitem", "getattr", "narrow", "select", "split", "chunk", "unbind"),
}
# What the passes and programs may leave unused, and what Dynamo does.
_PURE = VIEWS | {
    *("add", "sub", "mul", "div", "neg", "pow", "square", "tanh", "erf", "sigmoid", "exp", "sqrt"),
    *("rsqrt", "mean", "matmul", "softmax", "masked_fill", "repeat_interleave", "tensor"),
    *("cat", "gelu", "silu", "dropout", "layer_norm", "rms_norm", "mp.normalize_rms"),
    *("size", "numel", "dim", "floordiv"),
    *("eq", "ne", "gt", "ge", "lt", "le", "and_", "or_", "not_"),
}
# They write to an argument, though their names do not say so.
_WRITERS = frozenset(
    (
        *("setitem", "delitem", "setattr", "batch_norm", "instance_norm", "embedding_bag"),
        *("iand", "ior", "ixor", "ipow", "imod", "ifloordiv", "imatmul", "ilshift", "irshift"),
        "mp.normalize_batch",
    )
)


def name_of(node: Any) -> str:
    """Empty for a call that we cannot know, and for what is no call. Our own start with "mp."."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    return _name_of_target(node.target)


def _name_of_target(target: Any) -> str:
    if isinstance(target, str):
        return _SYNONYMS.get(target, target)
    module = getattr(target, "__module__", None) or ""
    if module == "torch._ops.mp":
        return str(target).removesuffix(".default")
    if module.startswith(("mixprec._compile.", "mixprec._ops.frozen.", "mixprec._ops.training.")):
        return f"mp.{target.__name__}"
    return _name_of_target(target.__name__) if module in _KNOWN_MODULES else ""


_signature = functools.cache(inspect.signature)


def apply(function: Callable[..., _Result], node: Node, *first: Any) -> _Result | None:
    """``function`` has torch's own parameters. None if the node's arguments do not fit them."""
    try:
        _signature(function).bind(*first, *node.args, **node.kwargs)
    except TypeError:
        return None
    return function(*first, *node.args, **node.kwargs)


def first_of(node: Node) -> Any:
    return node.args[0] if node.args else None


def tensor_of(node: Any) -> Tensor | None:
    value = example_of(node) if isinstance(node, Node) else None
    if isinstance(value, (tuple, list)) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def note_aliasing(node: Node) -> None:
    """Before any rewrite, since examples share memory only with those of their own arguments."""
    result, first = tensor_of(node), tensor_of(first_of(node))
    if result is not None and has_memory(result):
        given = (x for x in map(tensor_of, node.all_input_nodes) if x is not None and has_memory(x))
        node.meta[_SHARES] = any(x.untyped_storage() is result.untyped_storage() for x in given)
    if result is None or first is None or not (has_memory(result) and has_memory(first)):
        return
    if result.untyped_storage() is first.untyped_storage():
        node.meta[_SHIFT] = expression_of(result.storage_offset()) - expression_of(
            first.storage_offset()
        )
    elif is_idle_dropout(node) and [*map(expression_of, result.stride())] == [
        *map(expression_of, first.stride())
    ]:
        node.meta[_SHIFT] = 0  # The real one returns its argument, though the fake one copies it.


def aliases_first(node: Node) -> bool:
    """Whether the result shares the memory of the first argument."""
    return _SHIFT in node.meta


def shift_of(node: Node) -> Any:
    """How far the result starts after the first argument, whose memory it shares."""
    return node.meta[_SHIFT]


def has_memory(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return (
        type(tensor) is FakeTensor
        and is_strided
        and tensor.device.type == "cpu"
        and not tensor.is_neg()
    )


def _is_idle(input: Node, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    return training is False or p == 0


def is_idle_dropout(node: Node) -> bool:
    return name_of(node).startswith("dropout") and bool(apply(_is_idle, node))


def is_view(node: Node) -> bool:
    if not ((name_of(node) in VIEWS or is_idle_dropout(node)) and aliases_first(node)):
        return False
    return example_dtype(node) is example_dtype(node.args[0])


def example_dtype(node: Any) -> torch.dtype | None:
    return None if (tensor := tensor_of(node)) is None else tensor.dtype


def may_write(node: Node) -> bool:
    """Whether a node that is no view could change one of its tensors."""
    if not any(tensor_of(each) is not None for each in node.all_input_nodes):
        return False
    name = name_of(node)
    if name in ("and_", "or_", "not_"):
        return False
    if name == "embedding":
        return (node.args[3] if len(node.args) > 3 else node.kwargs.get("max_norm")) is not None
    return (
        not name
        or name.endswith("_")
        or name in _WRITERS
        or "out" in node.kwargs
        or aliases_first(node)
        or node.meta.get(_SHARES, False)
    )


def transform_change(node: Node) -> int:
    """1 if the node enters a transform of torch.func or forward AD, -1 if it leaves one, or 0."""
    name = getattr(node.target, "__name__", "")
    return name.endswith(("increment_nesting", "enter_dual_level")) - name.endswith(
        ("decrement_nesting", "exit_dual_level")
    )


def changes_mode(node: Node) -> bool:
    """Whether later calls get other gradients, or another precision."""
    name = getattr(node.target, "__name__", "")
    is_switch = any(word in name for word in ("grad_enabled", "inference_mode", "autocast"))
    return is_switch or bool(transform_change(node))


def is_pure(node: Node) -> bool:
    """Whether it may be left out if nothing reads its result."""
    return is_view(node) or (name_of(node) in _PURE and not may_write(node))


def erase_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node):
            graph.erase_node(node)
