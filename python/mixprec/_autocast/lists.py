"""Operator names, and the lists that say which operators a region lowers or keeps in float32."""

import difflib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from mixprec._accelerate.native import stock_is_native
from mixprec._core import integration
from mixprec._core.numerics import DTYPES_16_BIT
from mixprec._ops.mm_family import MM_FAMILY
from mixprec._torch.dispatcher import GROUPED_MM
from mixprec._torch.dynamo import constant_when_compiled
from mixprec._torch.modes import BUILT_IN_FUNCTIONS

Operators = Collection[str | Callable[..., Any]]

LEVELS = ("O0", "O1", "O2")

ATTENTION_LAYER = "multi_head_attention_forward"
# What runs on our kernels.
PRODUCTS = (
    *("linear", "matmul", *MM_FAMILY, "einsum", "tensordot", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("grouped_mm", "scaled_dot_product_attention", ATTENTION_LAYER),
)
_RECURRENT = (
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
)
# torch.autocast would hand these to 16-bit kernels that are very slow without 16-bit hardware.
_SLOW_IN_16_BITS = (*_RECURRENT, "linalg_multi_dot", "chain_matmul", "conv_tbc")
# Their results overflow fp16, or need more than 8 bits.
_SENSITIVE = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "pow", "reciprocal", "rsqrt", "softplus"),
    *("sinh", "cosh", "tan", "acos", "asin", "erfinv", "sum", "cumsum", "cumprod", "logsumexp"),
    *("softmax", "log_softmax", "softmin", "layer_norm", "group_norm", "norm", "normalize"),
)
_DEFAULT_DENIED = {"O1": (*_SLOW_IN_16_BITS, *_SENSITIVE), "O2": _SLOW_IN_16_BITS}

# Other names of an operator -> the one that the lists use.
_SPELLINGS = {
    **{f"__{side}{name}__": name for name in ("add", "sub", "mul", "pow") for side in ("", "r")},
    **{f"__{name}__": name for name in ("matmul", "eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **dict.fromkeys(("__truediv__", "__rtruediv__", "__rdiv__", "true_divide", "divide"), "div"),
    **{"dsmm": "mm", "spmm": "mm", "hsmm": "hspmm", "saddmm": "sspaddmm"},
    **dict.fromkeys(("__rmatmul__", "linalg_matmul"), "matmul"),
    **{"multiply": "mul", "subtract": "sub", "concat": "cat", "concatenate": "cat", "vdot": "dot"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
}


_NAMESPACES = [
    *(("", space) for space in (torch.Tensor, torch.functional, torch.nn.functional)),
    ("", BUILT_IN_FUNCTIONS),
    *((f"{name}_", getattr(torch, name)) for name in ("linalg", "fft", "special")),
]


def _torch_functions() -> Iterator[tuple[Any, str]]:
    for prefix, space in _NAMESPACES:
        for attribute in dir(space):
            name = _SPELLINGS.get(prefix + attribute, prefix + attribute)
            # In-place operators cannot be cast.
            if (
                name.startswith("_")
                or name.endswith("_")
                or "__" in name
                or "torch_function" in name
            ):
                continue
            function = getattr(space, attribute)
            if callable(function) and attribute.islower():
                yield function, name


_NAMES = dict(_torch_functions()) | {getattr(torch, GROUPED_MM, None): "grouped_mm"}
_KNOWN = frozenset(_NAMES.values())


@constant_when_compiled
def name_of(function: Any) -> str:
    """The name that lists know a torch function by, or an empty one."""
    return _NAMES.get(function) or integration.active.product_name(function)


def _parse_name(argument: str, entry: object) -> str:
    if callable(entry):
        if name := name_of(entry):
            return name
        entry = getattr(entry, "__name__", repr(entry))
        problem = f"{argument} takes torch's own functions, which {entry} is not"
    elif isinstance(entry, str):
        name = entry.replace(".", "_")
        if (name := _SPELLINGS.get(name, name)) in _KNOWN:
            return name
        problem = f"{argument} names the unknown operator {entry!r}"
    else:
        raise TypeError(f"{argument} must hold operator names or functions, got {entry!r}")
    close = difflib.get_close_matches(str(entry).lower(), sorted(_KNOWN), 3)
    raise ValueError(
        problem + (f"; did you mean {' or '.join(map(repr, close))}?" if close else "")
    )


def _parse_names(argument: str, entries: Any) -> set[str]:
    if isinstance(entries, str) or callable(entries):
        entries = [entries]
    if not isinstance(entries, Collection):
        raise TypeError(
            f"{argument} must be a list of operator names or functions, got {entries!r}"
        )
    return {_parse_name(argument, entry) for entry in entries}


@constant_when_compiled
def _merged(precision: str, level: str, allow: Operators, deny: Operators) -> tuple[str, str]:
    """Each list as words in a string, which is a constant that torch.compile can hold."""
    if level not in LEVELS:
        raise ValueError(f"level must be 'O0', 'O1' or 'O2', got {level!r}")
    allowed, denied = _parse_names("allow", allow), _parse_names("deny", deny)
    if both := allowed & denied:
        raise ValueError(f"allow and deny both name {', '.join(sorted(both))}")
    if precision != "fp8":
        fast_enough = _RECURRENT if stock_is_native(DTYPES_16_BIT[precision]) else ()
        denied |= set(_DEFAULT_DENIED.get(level, ())).difference(allowed, fast_enough)
    elif others := allowed - set(PRODUCTS):
        raise ValueError(f"allow names {', '.join(sorted(others))}, but only products run in fp8")
    return " ".join(allowed | (set(PRODUCTS) - denied)), " ".join(denied)


def parse_lists(
    precision: str, level: str, allow: Operators, deny: Operators
) -> tuple[frozenset[str], frozenset[str]]:
    """The allowed and the denied operators, with the level's defaults."""
    allowed, denied = _merged(precision, level, allow, deny)
    return frozenset(allowed.split()), frozenset(denied.split())
