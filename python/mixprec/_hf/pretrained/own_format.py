"""The quantized weights of a checkpoint that mixprec saved."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._hf.pretrained.files import FileTensor, aligned_copy
from mixprec._hf.pretrained.names import owner
from mixprec._ops.frozen import Scheme
from mixprec._quantization.layers import is_transposed, round_weight
from mixprec.nn._conversion.kinds import has_quantized_form, is_mixture, weight_names
from mixprec.nn._frozen import state_dict as state
from mixprec.nn._frozen.stored import Stored


class Rounded(NamedTuple):
    """A weight that is stored at 8 bits, or at 4. Each of the layers that share it has a scheme."""

    read: Callable[[], Stored]
    schemes: list[Scheme]
    dtype: torch.dtype


def is_own_format(tensors: dict[str, FileTensor]) -> bool:
    marks = {key: re.search(state.FORMAT_MARK + r"\d+$", key) for key in tensors}
    for key, mark in marks.items():
        if mark and mark[0] not in state.FORMATS:
            raise tensors[key].error("marks a format that this version of mixprec does not know")
    return any(marks.values())


def mark_4_bits(tensors: dict[str, FileTensor]) -> None:
    for key, mark in list(tensors.items()):
        name = key.removesuffix(state.INT4_FORMAT)
        if name != key and name in tensors:
            if (mark.dtype, mark.shape) != (torch.int32, (4,)):
                raise mark.error("must be four int32 values")
            shape = tuple(mark.read()[2:].tolist())
            tensors[name] = tensors[name]._replace(shape=shape, is_4_bit=True)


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
    if not source.is_codes:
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
    return Rounded(
        partial(read_stored, layer, shape, source, shared, schemes[0]), schemes, source.precision
    )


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
    return Rounded(
        lambda: round_weight(tie, source.read(), source.dtype), rounded.schemes, source.dtype
    )


def read_stored(
    layer: Module,
    shape: tuple[int, ...],
    source: FileTensor,
    beside: dict[str, Tensor],
    scheme: Scheme,
) -> Stored:
    found = {suffix: aligned_copy(x) for suffix, x in (beside | {"": source.read()}).items()}
    try:
        return state.read_stored(found, scheme, shape, is_transposed(layer), is_mixture(layer))
    except ValueError as error:
        raise source.error(f"cannot be loaded: {error}") from None
