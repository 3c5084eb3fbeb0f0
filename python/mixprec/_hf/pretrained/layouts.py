"""The 8-bit weights of a checkpoint, in a published layout or in mixprec's own."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._hf.pretrained.files import FileTensor, aligned_copy
from mixprec._hf.pretrained.names import owner
from mixprec._hf.pretrained.schemes import Declarations, Declared
from mixprec._ops.frozen import DYNAMIC, SIGNED, STATIC, UNROUNDED, WEIGHT_DTYPES, Scheme
from mixprec._quantization.layers import is_transposed, round_weight, weight_names
from mixprec.nn._conversion.kinds import has_quantized_form
from mixprec.nn._frozen import state_dict as state
from mixprec.nn._frozen.stored import Stored


class Rounded(NamedTuple):
    """A weight that is stored at 8 bits. Each of the layers that share it has a scheme."""

    read: Callable[[], Stored]
    schemes: list[Scheme]


def is_own_format(tensors: dict[str, FileTensor]) -> bool:
    marks = {key: re.search(state.FORMAT_MARK + r"\d+$", key) for key in tensors}
    for key, mark in marks.items():
        if mark and mark[0] not in state.FORMATS:
            raise tensors[key].error("marks a format that this version of mixprec does not know")
    return any(marks.values())


def own_names(model: Module) -> list[str]:
    """What a quantized model's state dict can have beside the stock model's names."""
    return [
        f"{path}.{name}{suffix}"
        for path, layer in model.named_modules(remove_duplicate=False)
        if has_quantized_form(layer)
        for name in weight_names(layer)
        for suffix in state.SUFFIXES
        if suffix
    ]


def read_own(
    model: Module, names: list[str], source: FileTensor, sources: dict[str, FileTensor]
) -> Rounded | None:
    """Takes the entries that go with the tied ``names`` out of ``sources``."""
    if source.dtype not in WEIGHT_DTYPES:
        return None
    entries = take_own(names, sources)
    # Another class may tie a head to the weight, which then has no entries of its own.
    entries = [found or next(filter(None, entries), {}) for found in entries]
    schemes = []
    shared: dict[str, Tensor] = {}
    for name, found in zip(names, entries, strict=True):
        shared = found | shared
        try:
            schemes.append(state.read_scheme(found))
        except ValueError as error:
            raise source.error(f"cannot be loaded as {name!r}: {error}") from None
    layer, shape = owner(model, names[0])[0], model.get_parameter(names[0]).shape
    return Rounded(partial(_stored, layer, shape, source, shared, schemes[0]), schemes)


def take_own(names: list[str], sources: dict[str, FileTensor]) -> list[dict[str, Tensor]]:
    """Takes each name's scales and format out of ``sources``, and returns them by suffix."""
    return [
        {x: sources.pop(name + x).read() for x in state.SUFFIXES if x and name + x in sources}
        for name in names
    ]


def requantize(
    model: Module, names: list[str], source: FileTensor, sources: dict[str, FileTensor]
) -> Rounded:
    """For a weight that is computed on loading, and of which only the scales were saved."""
    tie = [owner(model, name)[0] for name in names]
    rounded = read_own(model, names, source, sources)
    assert rounded is not None
    return Rounded(lambda: round_weight(tie, source.read(), source.dtype), rounded.schemes)


def _stored(
    layer: Module,
    shape: tuple[int, ...],
    source: FileTensor,
    beside: dict[str, Tensor],
    scheme: Scheme,
) -> Stored:
    found = {suffix: aligned_copy(x) for suffix, x in (beside | {"": source.read()}).items()}
    try:
        return state.read_stored(found, scheme, shape, is_transposed(layer))
    except ValueError as error:
        raise source.error(f"cannot be loaded: {error}") from None


def unpack(tensors: dict[str, FileTensor]) -> None:
    """Present int8 weights that compressed-tensors packed into int32 as plain ones."""
    for key in [key for key in tensors if key.endswith(".weight_packed")]:
        packed, name = tensors.pop(key), key.removesuffix("_packed")
        if name in tensors or name + "_shape" not in tensors:
            raise packed.error(f"needs {name + '_shape'!r}, and no {name!r}, beside it")
        shape = tuple(tensors.pop(name + "_shape").read().flatten().long().tolist())
        fits = len(shape) == 2 and packed.shape == (shape[0], -(-shape[1] // 4))
        if packed.dtype != torch.int32 or not fits:
            raise packed.error(f"does not hold 8-bit values of shape {list(shape)}")
        read = partial(_unpacked, packed, shape[1])
        tensors[name] = FileTensor(packed.file, name, torch.int8, shape, read)


def _unpacked(packed: FileTensor, columns: int) -> Tensor:
    # Each byte is a code plus 128.
    return packed.read().view(torch.uint8)[:, :columns].bitwise_xor(128).view(torch.int8)


def read_published(
    model: Module,
    names: list[str],
    source: FileTensor,
    others: dict[str, FileTensor],
    declarations: Declarations,
) -> Rounded | None:
    """Takes the scales that go with ``source`` out of ``others``."""
    layer, attribute = owner(model, names[0])
    path = source.key.rpartition(".")[0]
    declared = declarations.find([path, *(name.rpartition(".")[0] for name in names)], layer)
    config = declarations.file.name
    if source.dtype not in WEIGHT_DTYPES:
        # Without a scale it was left alone, perhaps under a name that the model no longer has.
        scale = others.get(f"{path}.weight_scale") or others.get(f"{path}.weight_scale_inv")
        if scale and declared and attribute == "weight":
            raise scale.error(
                f"is unused: its weight is {source.dtype}, although {config} declares it quantized"
            )
        return None
    if declared is None or source.dtype not in declared.dtypes:
        raise source.error(f"is {source.dtype}, which {config} does not declare for this layer")
    if source.parts:
        raise source.error(f"is fused or split into {names[0]!r}, which needs float weights")

    def take(*suffixes: str) -> FileTensor | None:
        keys = [key for suffix in suffixes if (key := f"{path}.{suffix}") in others]
        return others.pop(keys[0]) if keys else None

    # Despite its name, weight_scale_inv multiplies the codes too.
    if (scale := take("weight_scale", "weight_scale_inv")) is None:
        raise source.error("is 8-bit, but its weight_scale is missing")
    shape = model.get_parameter(names[0]).shape
    scales, (rows, cols) = _weight_scales(scale, shape, is_transposed(layer), declared)
    _check_zero(take("weight_zero_point"))
    scheme = _input_scheme(source, declared, take)._replace(block_rows=rows, block_cols=cols)
    read = partial(_stored, layer, shape, source, {"_scale": scales}, scheme)
    return Rounded(read, [scheme] * len(names))


def _weight_scales(
    scale: FileTensor, shape: tuple[int, ...], transposed: bool, declared: Declared
) -> tuple[Tensor, tuple[int, int]]:
    values, rows = _read_scale(scale), shape[transposed]
    allowed: list[tuple[int, ...]] = []
    if "tensor" in declared.strategies:
        allowed += [(), (1,), (1, 1)]
    if "channel" in declared.strategies and not transposed:
        allowed += [(rows, 1), (rows,)]
    if scale.shape in allowed:
        return values.flatten().expand(rows).contiguous(), (0, 0)
    if "block" in declared.strategies and len(shape) == 2 and not transposed:
        allowed += [tuple(-(-n // step) for n, step in zip(shape, declared.block, strict=True))]
        if scale.shape in allowed:
            return values, declared.block
    blocks = " of {} x {}".format(*declared.block) if any(declared.block) else ""
    raise scale.error(
        f"has shape {list(scale.shape)}, which is not one scale for each"
        f" {' or '.join(declared.strategies)}{blocks} of a weight of shape {list(shape)}"
    )


def _input_scheme(
    source: FileTensor, declared: Declared, take: Callable[..., FileTensor | None]
) -> Scheme:
    if declared.inputs is None:
        return Scheme(UNROUNDED)
    scale = None if declared.inputs == "dynamic" else take("input_scale", "activation_scale")
    if scale is None:
        if declared.inputs == "static":
            raise source.error("has static inputs, but its input_scale is missing")
        take("input_scale_ub")  # fbgemm's cap on the range of a row, which we do not clip
        return Scheme(DYNAMIC)
    value = _read_scale(scale)
    if value.numel() != 1 or value == 0:
        raise scale.error("must be one positive number")
    zero_point = take("input_zero_point")
    if not declared.asymmetric_inputs:
        _check_zero(zero_point)
        return Scheme(STATIC, float(value), SIGNED)
    if zero_point is None:
        raise source.error("has asymmetric inputs, but its input_zero_point is missing")
    if zero_point.dtype != torch.int8 or (code := zero_point.read()).numel() != 1:
        raise zero_point.error("must be one int8 value")
    return Scheme(STATIC, float(value), int(code) + 128)


def _read_scale(scale: FileTensor) -> Tensor:
    if not scale.dtype.is_floating_point:
        raise scale.error(f"is {scale.dtype}, but a scale must be floating-point")
    values = scale.read().float()
    if not (values.isfinite() & (values >= 0)).all():
        raise scale.error("holds a scale that is negative or not finite")
    return values


def _check_zero(zero_point: FileTensor | None) -> None:
    if zero_point is not None and zero_point.read().float().any():
        raise zero_point.error("is not zero, although the scheme is symmetric")
