"""The quantized weights of a published checkpoint.

transformers may split, join or stack the stored matrices. Their scales follow their rows.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._hf.pretrained import scales as scaling
from mixprec._hf.pretrained.files import FileTensor, aligned_copy
from mixprec._hf.pretrained.four_bits import Groups, without_idle_scales
from mixprec._hf.pretrained.names import owner
from mixprec._hf.pretrained.own_format import Rounded
from mixprec._hf.pretrained.scales import WEIGHT_SCALES, Companions
from mixprec._hf.pretrained.schemes import Declarations, Declared
from mixprec._ops.frozen import DYNAMIC, INT4, STATIC, Scheme, dequantize_weight, int4
from mixprec._quantization.layers import is_transposed, rows_of
from mixprec.nn._conversion.kinds import has_quantized_form, is_mixture, may_be_int4
from mixprec.nn._frozen.int4 import gathered, store_int4
from mixprec.nn._frozen.stored import Stored

_NOT_BY_ROWS = "is rearranged on loading, and not by whole rows, so it needs floats"


class _Scaled(NamedTuple):
    """A stored tensor that is, or is to become, 8-bit."""

    weight: FileTensor
    scale: FileTensor
    declared: Declared


def read_published(
    model: Module,
    names: list[str],
    source: FileTensor,
    companions: Companions,
    declarations: Declarations,
) -> Rounded | None:
    """Takes the scales that go with ``source``. None if it is an ordinary float tensor."""
    layer, parts = owner(model, names[0])[0], source.parts or (source,)
    found = [_declared(layer, names, part, companions, declarations) for part in parts]
    if not any(found):
        return None
    first = parts[found.index(next(filter(None, found)))]
    declared = found[0]
    if (
        declared is None
        or any(x != declared for x in found)
        or len({x.precision for x in parts}) > 1
    ):
        raise first.error(f"is joined into {names[0]!r} with tensors of another precision")
    scheme, *others = {scaling.input_scheme(part, declared, companions) for part in parts}
    if others or (scheme.activations == STATIC and is_mixture(layer)):
        scheme = Scheme(DYNAMIC)
    schemes = [scheme] * len(names)
    if declared.dtypes == (INT4,):
        if not may_be_int4(layer) or (is_transposed(layer) and not source.is_4_bit):
            raise source.error(f"is 4-bit, which a {type(layer).__name__} cannot hold")
        groups = [Groups(part, declared, companions) for part in parts]
        for part in parts:  # AutoGPTQ writes a bias of zeros for a layer that has none.
            if (bias := companions.find(part, "bias")) and not bias.read().float().any():
                companions.take(part, "bias")
        is_plain_awq = declared.packing == "awq" and not source.parts
        divisors = companions.take_awq_divisors(source) if is_plain_awq else None
        read = partial(_read_4_bits, layer, source, groups, divisors)
        return Rounded(read, schemes, INT4)
    scaled = [_scaled(part, declared, companions) for part in parts]
    dtype = source.dtype if source.is_codes else declared.dtypes[0]
    if source.parts or is_mixture(layer):
        return Rounded(partial(_read_joined, layer, source, scaled, dtype), schemes, dtype)
    scale = scaled[0].scale
    scales = scaling.matrix_scales(
        scale, scaling.read_positive_scale(scale), source.shape, is_transposed(layer), declared
    )
    return Rounded(lambda: _as_stored(layer, source.read(), *scales, dtype), schemes, dtype)


def _declared(
    layer: Module, names: list[str], part: FileTensor, companions: Companions, all: Declarations
) -> Declared | None:
    paths = [key.rpartition(".")[0] for key in (part.key, *names)]
    declared, config = all.find(paths, layer), all.file.name
    if part.is_codes:
        # compressed-tensors may leave 4-bit codes unpacked, in int8.
        is_unpacked = part.precision is torch.int8 and not all.packing
        if declared is None or {part.precision, *[INT4] * is_unpacked}.isdisjoint(declared.dtypes):
            raise part.error(f"is {part.precision}, which {config} does not declare for this layer")
        return declared
    # Without a scale it was left alone, perhaps under a name that the model no longer has.
    is_weight = part.key.endswith((".weight", "_proj"))
    scale = companions.find(part, *WEIGHT_SCALES[:2]) if declared and is_weight else None
    if scale and not (all.is_uncompressed and has_quantized_form(layer)):
        raise scale.error(
            f"is unused: its weight is {part.dtype}, although {config} declares it quantized"
        )
    return declared if scale else None


def _scaled(part: FileTensor, declared: Declared, companions: Companions) -> _Scaled:
    if (scale := companions.take(part, *WEIGHT_SCALES)) is None:
        raise part.error("is 8-bit, but its weight_scale is missing")
    if index := companions.find(part, "weight_g_idx"):
        raise index.error(
            "reorders the groups of an 8-bit weight (actorder), which is not supported"
        )
    scaling.check_zero(companions.take(part, "weight_zero_point"))
    return _Scaled(part, scale, declared)


def _as_stored(
    layer: Module, values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> Stored:
    rows, experts = rows_of(layer, values)
    if rows.dtype != dtype:  # The checkpoint has scales, but was saved before they were applied.
        limits = torch.iinfo(dtype) if dtype is torch.int8 else torch.finfo(dtype)
        steps = dequantize_weight(torch.ones_like(rows), scales, *block)
        rows = (rows / steps.to(rows.dtype)).float().nan_to_num(0.0).clamp(limits.min, limits.max)
        rows = rows.round() if dtype is torch.int8 else rows
    return Stored(
        aligned_copy(rows, dtype), aligned_copy(scales), None, None, *block, experts=experts
    )


def _row_numbers(layer: Module, source: FileTensor) -> Tensor | None:
    """For each row of the result, its place among those of all the parts, if rows stay whole."""
    parts = source.parts or (source,)
    if is_transposed(layer) and (source.parts or not source.is_4_bit):
        return None
    counts = [math.prod(part.shape[:-1]) for part in parts]
    if source.join is None:
        return torch.arange(counts[0])
    numbers = zip(parts, torch.arange(sum(counts)).split(counts), strict=True)
    by_key = {part.key: own.view(*part.shape[:-1], 1) for part, own in numbers}
    try:
        joined = source.join(lambda part: by_key[part.key])
    except (RuntimeError, ValueError, LookupError):
        return None
    is_whole = all(part.shape[-1:] == source.shape[-1:] for part in parts)
    return joined.flatten() if is_whole and joined.shape == (*source.shape[:-1], 1) else None


def _by_row(scales: Tensor, block: tuple[int, int], rows: int) -> Tensor:
    return scales.repeat_interleave(min(block[0], rows), 0)[:rows] if block[0] else scales[:, None]


def _is_flipped(layer: Module, source: FileTensor, values: Tensor) -> bool:
    """Whether a stack of experts is stored as [in, out]. Only its values show that."""
    part, *others = source.parts or (source,)
    if not others and len(part.shape) == 3 and is_mixture(layer):
        stored = part.read().view(torch.uint8 if part.is_codes else values.dtype)
        own = values.view(stored.dtype)
        if own.equal(stored) or own.equal(stored.mT):
            return own.equal(stored) == is_transposed(layer)
    raise source.error(_NOT_BY_ROWS)


def _row_scales(part: _Scaled, flips: bool) -> list[tuple[Tensor, tuple[int, int]]]:
    """For each of its matrices, the scales of each row, and the sides of their blocks."""
    *stack, rows, cols = part.weight.shape
    scales, declared = scaling.read_positive_scale(part.scale), part.declared
    if not stack:
        scales = scales[None]
    elif scales.numel() == 1:
        scales = scales.flatten().expand(stack[0])
    elif len(scales) != stack[0]:
        raise part.scale.error(f"has shape {list(scales.shape)}, but there are {stack[0]} experts")
    if flips:
        rows, cols, declared = cols, rows, declared._replace(block=declared.block[::-1])
        scales = scales.mT if scales.dim() == 3 else scales
    # transformers gives the gate and the other half of a stack one scale each.
    if stack and scales.shape[1:] == (2, 1) and declared.strategies == ("tensor", "channel"):
        scales = scales.repeat_interleave(rows // 2, 1)
    found = (
        scaling.matrix_scales(part.scale, x.contiguous(), (rows, cols), False, declared)
        for x in scales
    )
    return [(_by_row(values, block, rows), block) for values, block in found]


def _read_joined(
    layer: Module, source: FileTensor, parts: Sequence[_Scaled], dtype: torch.dtype
) -> Stored:
    values, numbers = source.read(), _row_numbers(layer, source)
    if any(len(part.weight.shape) not in (2, 3) for part in parts):
        raise source.error(_NOT_BY_ROWS)
    flips = numbers is None and _is_flipped(layer, source, values)
    found = [each for part in parts for each in _row_scales(part, flips)]
    height, width = max(block for _, block in found)
    across = max(x.shape[1] for x, _ in found)
    scales = torch.cat([x.expand(-1, across) for x, _ in found])
    scales = scales if numbers is None else scales[numbers]
    if not height:
        return _as_stored(layer, values, scales[:, 0], (0, 0), dtype)
    # Blocks must not straddle two experts, or two stored matrices.
    length = values.shape[-1 if is_transposed(layer) else -2]
    height = math.gcd(height, length, *(len(x) for x, _ in found))
    if not scales[::height].repeat_interleave(height, 0).equal(scales):
        height = 1
    return _as_stored(layer, values, scales[::height], (height, width), dtype)


def _read_4_bits(
    layer: Module, source: FileTensor, parts: Sequence[Groups], divisors: FileTensor | None
) -> Stored:
    numbers, size = _row_numbers(layer, source), parts[0].size
    if numbers is None:
        raise source.error(_NOT_BY_ROWS)
    experts = source.shape[0] if is_mixture(layer) else 0

    def joined(read: Callable[[Groups], Tensor]) -> Tensor:
        return torch.cat(list(map(read, parts)))[numbers] if source.parts else read(parts[0])

    codes, order = joined(Groups.codes), None
    orders = torch.stack([part.order() for part in parts])
    if not orders.eq(torch.arange(orders.shape[1])).all():
        ends = list(itertools.accumulate(x.shape[0] for x in source.parts or [source]))
        owners = torch.bucketize(numbers, torch.tensor(ends), right=True).view(experts or 1, -1)
        order = orders[owners[:, 0]]
        if any(orders[x.unique()].ne(own).any() for x, own in zip(owners, order, strict=True)):
            raise source.error(
                "is joined with a matrix whose inputs are in other groups (desc_act)"
            )
        codes = gathered(codes, order)
    matrix = int4.Affine(codes, joined(Groups.scales), joined(Groups.zeros) * int4.ZERO_STEPS)
    stored = store_int4(without_idle_scales(matrix, size), size, experts, order)
    if divisors is not None:
        if not (factors := 1 / scaling.read_positive_scale(divisors)).isfinite().all():
            raise divisors.error("holds a scale of zero")
        stored.column_scales, stored.column_means = factors, torch.zeros_like(factors)
    return stored
