"""Python values as JSON. Scalars stand for themselves, and all else is ``[tag, *fields]``.

Reading builds only the types that are named here.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mixprec._optim.links import as_saved
from mixprec._tools.checkpoints.tensors import DTYPES, TensorReader, TensorWriter, name_of
from mixprec._torch.tensors import sparse_parts

Path = tuple[Any, ...]

MAX_DEPTH = 64
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()} | {defaultdict: "dict"}


def format_path(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def encode(value: Any, path: Path, tensors: TensorWriter) -> Any:
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"{format_path(path[:4])} holds itself, or is over {MAX_DEPTH} levels deep"
        )
    tag = _TAGS.get(type(value))
    if tag in _SEQUENCES:
        return [tag, *(encode(item, (*path, i), tensors) for i, item in enumerate(value))]
    if tag in _MAPPINGS:
        pairs = (
            [encode(part, (*path, pair[0]), tensors) for part in pair] for pair in value.items()
        )
        return [tag, *pairs]
    try:
        return _encode_leaf(value, format_path(path), tensors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{format_path(path)}: {error}") from error


def _encode_leaf(value: Any, key: str, tensors: TensorWriter) -> Any:
    if type(value) in _SCALARS:
        if type(value) is int and value.bit_length() > 2048:  # Python limits decimal digits.
            raise ValueError("an integer must have at most 2048 bits")
        return value
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            parts = [tensors.add(part, key) for part in sparse_parts(value)]
            return ["sparse", *parts, list(value.shape), value.is_coalesced()]
        return ["tensor", tensors.add(as_saved(value), key)]
    if type(value) is np.ndarray or isinstance(value, (np.number, np.bool_)):
        tag = "array" if type(value) is np.ndarray else "number"
        return [tag, tensors.add(torch.from_numpy(np.array(value, order="C")), key)]
    if type(value) is bytes:
        return ["bytes", value.hex()]
    if type(value) is complex:
        return ["complex", value.real, value.imag]
    if type(value) is torch.dtype:
        return ["dtype", name_of(value)]
    raise TypeError(
        f"the type {type(value).__name__} cannot be stored: give numbers, strings, tensors, "
        "arrays and plain containers, or make an object with state_dict() an entry of its own"
    )


def decode(node: Any, path: Path, tensors: TensorReader, like: Callable[[Path], Any]) -> Any:
    """`like` gives the tensor, if any, whose layout the one at a path should have."""
    if type(node) in _SCALARS:
        return node
    if len(path) > MAX_DEPTH:
        raise ValueError(f"{format_path(path[:4])} is over {MAX_DEPTH} levels deep")
    tag, *fields = node
    if tag in _SEQUENCES:
        items = [decode(item, (*path, i), tensors, like) for i, item in enumerate(fields)]
        return _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        result = _MAPPINGS[tag]()
        for key_node, item in fields:
            key = decode(key_node, (*path, "key"), tensors, lambda _: None)
            result[key] = decode(item, (*path, key), tensors, like)
        return result
    try:
        return _decode_leaf(tag, fields, tensors, like(path))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{format_path(path)}: {error}") from error


def _decode_leaf(tag: str, fields: list[Any], tensors: TensorReader, like: Any) -> Any:
    match tag, fields:
        case "tensor", [description]:
            return tensors.read(description, like)
        case "array" | "number", [description]:
            tensor = tensors.read(description)
            if tensor.is_meta:
                return tensor
            return tensor.numpy() if tag == "array" else tensor.numpy()[()]
        case "sparse", [first, second, list(shape), bool(coalesced)]:
            indices, entries = tensors.read(first), tensors.read(second)
            if entries.is_meta:
                return entries
            return torch.sparse_coo_tensor(
                indices, entries, shape, device="cpu", is_coalesced=coalesced, check_invariants=True
            )
        case "bytes", [str(digits)]:
            return bytes.fromhex(digits)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "dtype", [str(name)]:
            return DTYPES[name]
    raise ValueError(f"{tag!r:.40} with {len(fields)} fields is no known kind of value")
