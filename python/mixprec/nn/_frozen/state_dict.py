"""The entries of a quantized weight in a state dict. They are plain tensors, the same on any CPU.

Each key is the weight's own key and a suffix. So whatever drops a tied weight's key by a
pattern, as ``save_pretrained`` does, drops its scales too.

The codes have the stock weight's shape and a last dimension of size 1. A loader that does not know
the format ignores keys, but raises on a shape, so it cannot take the codes for weights. 4-bit
codes and their scales are saved in the panels in which they are held.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._ops.checks import holds_dense_data
from mixprec._ops.frozen import INT4, SIGNED, STATIC, UNROUNDED, WEIGHT_DTYPES, Scheme, int4
from mixprec.nn._frozen.int4 import Int4Stored
from mixprec.nn._frozen.stored import Stored, as_rows

FORMAT_MARK = "_format_v"
# int32: activations, zero point, rows and columns of a block.
FORMAT = FORMAT_MARK + "2"
# int32: activations, group size, and the rows and columns of the matrix.
INT4_FORMAT = FORMAT_MARK + "3"
# All that are read. In version 1 the codes had just the stock weight's shape.
FORMATS = (FORMAT, FORMAT_MARK + "1", INT4_FORMAT)
INPUT_SCALE = "_input_scale"
# Suffix -> field of Stored. Tied layers share these, so a file may hold them under one name only.
SHARED = {
    "": "held",
    "_scale": "scales",
    "_column_scale": "column_scales",
    "_column_mean": "column_means",
    "_order": "order",
}
SUFFIXES = (*SHARED, INPUT_SCALE, *FORMATS)


# The key under which each weight's copies last went into a state dict, and its scales there.
_last_copied: weakref.WeakKeyDictionary[Stored, Any] = weakref.WeakKeyDictionary()


def _by_suffix(tensors: dict[str, Tensor], codes: Tensor) -> dict[str, Tensor]:
    tensors = tensors | {"held": codes.unsqueeze(-1)}
    return {suffix: tensors[field] for suffix, field in SHARED.items() if field in tensors}


def _copies(
    stored: Stored, transposed: bool, key: str, state: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Tools tell tied weights by their shared memory, so those share their copies."""
    twin, was_transposed, scales = _last_copied.get(stored, (key, transposed, None))
    is_twin = twin != key and was_transposed == transposed and twin in state
    if is_twin and scales() is state.get(twin + "_scale", False):
        return {x: state[twin + x].detach() for x in SHARED if twin + x in state}
    copies = stored.copied_tensors()
    _last_copied[stored] = key, transposed, weakref.ref(copies["scales"])
    with torch.inference_mode(stored.held.is_inference()):
        return _by_suffix(copies, stored.as_stock(copies["held"], transposed).contiguous())


def format_of(stored: Stored) -> str:
    return INT4_FORMAT if stored.precision is INT4 else FORMAT


def entries(
    stored: Stored, scheme: Scheme, transposed: bool, key: str, state: Mapping[str, Any]
) -> dict[str, Tensor]:
    """By suffix, for the weight ``key`` of the state dict so far."""
    fields = scheme.activations, scheme.zero_point, stored.block_rows, stored.block_cols
    if stored.precision is INT4:
        result = _by_suffix(stored.tensors(), stored.held)
        fields = scheme.activations, stored.block_cols, stored.shape[0], stored.shape[1]
    elif stored.plain_shape or transposed:
        result = _copies(stored, transposed, key, state)
    else:
        result = _by_suffix(stored.tensors(), stored.as_stock(stored.held, False))
    if scheme.activations == STATIC:
        result[INPUT_SCALE] = torch.tensor(scheme.input_scale, dtype=torch.float32, device="cpu")
    result[format_of(stored)] = torch.tensor(fields, dtype=torch.int32, device="cpu")
    return result


def entries_in(state: Mapping[str, Any], key: str) -> dict[str, Any]:
    """What ``state`` has for the weight ``key``, by suffix."""
    return {suffix: state[key + suffix] for suffix in SUFFIXES if key + suffix in state}


def read_scheme(found: Mapping[str, Any]) -> Scheme:
    marks = [mark for mark in FORMATS if mark in found]
    if not marks:
        raise ValueError(
            f"'{FORMAT}' is missing beside the weight: it was not saved from a quantized layer, "
            "or by a later version of mixprec"
        )
    if marks[1:]:
        raise ValueError(f"it is marked as two formats, {marks}")
    activations, zero_point, rows, cols = _tensor(found, marks[0], (4,), torch.int32).tolist()
    if marks == [INT4_FORMAT]:
        int4.check_group_size(zero_point)
        zero_point, rows, cols = SIGNED, 1, zero_point
        if activations == STATIC:
            raise ValueError("a 4-bit weight cannot have a static input")
    if activations != STATIC and INPUT_SCALE in found:
        raise ValueError(f"'{INPUT_SCALE}' is unused, as the layer's input is not static")
    scale = float(_tensor(found, INPUT_SCALE, ())) if activations == STATIC else 1.0
    scheme = Scheme(activations, scale, zero_point, rows, cols)
    check_scheme(scheme)
    return scheme


def read_stored(
    found: Mapping[str, Any],
    scheme: Scheme,
    shape: tuple[int, ...],
    transposed: bool,
    has_experts: bool,
) -> Stored:
    """For a stock weight of ``shape``. The result may share memory with ``found``."""
    experts = shape[0] if has_experts else 0
    if experts and (scheme.activations == STATIC or "_column_scale" in found):
        raise ValueError("experts have neither a static input nor column terms")
    if INT4_FORMAT in found:
        matrix = as_rows(torch.empty(shape, device="meta"), transposed, experts)
        return _read_int4(found, scheme.block_cols, tuple(matrix.shape), experts)
    if "_order" in found:
        raise ValueError("'_order' is unused, as the weight is not a 4-bit one")
    codes = _tensor(found, "", (*shape, 1) if FORMAT in found else shape, *WEIGHT_DTYPES)
    codes = as_rows(codes.view(shape), transposed, experts).contiguous()
    blocks = scheme.block_rows, scheme.block_cols
    scale_shape: tuple[int, ...] = codes.shape[:1]
    if scheme.block_rows:
        if codes.dim() != 2:
            raise ValueError("only a matrix can be scaled in blocks")
        if experts > 1 and len(codes) // experts % scheme.block_rows:
            raise ValueError(f"an expert's rows are not whole blocks of {scheme.block_rows}")
        scale_shape = tuple(
            -(-size // step) for size, step in zip(codes.shape, blocks, strict=True)
        )
    stored = Stored(
        codes, _tensor(found, "_scale", scale_shape), None, None, *blocks, experts=experts
    )
    if "_column_scale" in found or "_column_mean" in found:
        if codes.dim() != 2 or scheme.block_rows:
            raise ValueError("column terms need a matrix with one scale for each row")
        stored.column_scales = _tensor(found, "_column_scale", codes.shape[1:])
        stored.column_means = _tensor(found, "_column_mean", codes.shape[1:])
    return stored


def _read_int4(
    found: Mapping[str, Any], group_size: int, shape: tuple[int, ...], experts: int
) -> Stored:
    if (saved := tuple(found[INT4_FORMAT][2:].tolist())) != shape or 0 in shape:
        raise ValueError(f"it is a matrix of shape {list(saved)}, not {list(shape)}")
    if shape[1] > int4.MAX_DEPTH:
        raise ValueError(f"a 4-bit weight has at most {int4.MAX_DEPTH} inputs")
    of_codes, of_scales = int4.packed_shapes(shape, group_size, experts or 1)
    codes = _tensor(found, "", (*of_codes, 1), torch.int8).squeeze(-1)
    scales, order = _tensor(found, "_scale", of_scales, *FLOAT_DTYPES), None
    if "_order" in found:
        order = _tensor(found, "_order", (experts or 1, shape[1]), torch.int32)
        if (order.sort().values != torch.arange(shape[1], device="cpu")).any():
            raise ValueError("'_order' must name each input once")
    fields: dict[str, Any] = {"plain_shape": shape, "experts": experts, "order": order}
    if "_column_scale" in found or "_column_mean" in found:
        if experts or order is not None:
            raise ValueError("column terms need a single matrix, in its own order")
        fields |= {
            SHARED[x]: _tensor(found, x, shape[1:]) for x in ("_column_scale", "_column_mean")
        }
    return Int4Stored(codes, scales, block_rows=1, block_cols=group_size, **fields)


def check_scheme(scheme: Scheme) -> None:
    if not UNROUNDED <= scheme.activations <= STATIC:
        raise ValueError(f"{scheme.activations} is not a known way to round activations")
    if not 0 < scheme.input_scale < math.inf:
        raise ValueError(f"the input scale must be positive and finite, got {scheme.input_scale}")
    if not SIGNED <= scheme.zero_point <= 255:
        raise ValueError(f"the zero point must be from 0 to 255, got {scheme.zero_point}")
    blocks = scheme.block_rows, scheme.block_cols
    if blocks != (0, 0) and min(blocks) < 1:
        raise ValueError(f"a block's sizes must be positive, got {blocks}")


def _tensor(
    found: Mapping[str, Any], suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor:
    what, dtypes = f"'{suffix}'" if suffix else "the weight", dtypes or (torch.float32,)
    if suffix not in found:
        raise ValueError(f"{what} is missing")
    value = found[suffix]
    if not holds_dense_data(value):
        raise ValueError(f"{what} must be a dense tensor that holds data")
    if value.dtype not in dtypes:
        raise ValueError(f"{what} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.shape != shape:
        raise ValueError(f"{what} must have shape {list(shape)}, got {list(value.shape)}")
    return value.detach().cpu().contiguous()
