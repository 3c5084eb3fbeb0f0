"""Where each tensor of the model comes from, settled and checked before the weights are read."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from .._ops.frozen import WEIGHT_DTYPES
from .._quantization.layers import has_quantized_form, weight_names
from . import layouts, skeleton
from .files import CONFIG, Entry
from .names import Source, check_unused, match
from .schemes import Declarations


class Step(NamedTuple):
    """One tensor, with all its names in the model."""

    names: list[str]
    source: Source
    rounded: layouts.Rounded | None


def plan(
    model: PreTrainedModel,
    listing: Path,
    tensors: dict[str, Entry],
    declarations: Declarations | None,
) -> list[Step]:
    """Largest first, so that its float copy is gone before the model has grown.

    Without ``declarations`` the format is mixprec's own. Tensors that no file holds are computed.
    """
    extra_names = layouts.own_names(model) if declarations is None else []
    layouts.unpack(tensors)
    sources, others = match(model, tensors, [*model.state_dict(), *extra_names])
    steps, absent = [], []
    for tie in _ties(model):
        if sources.keys().isdisjoint(tie):
            absent += tie
            continue
        for names, source in _untie_unequal(model, tie, sources):
            _check_fit(model, names, source)
            if declarations is None:
                rounded = layouts.read_own(model, names, source, sources)
            else:
                rounded = layouts.read_published(model, names, source, others, declarations)
            steps.append(Step(names, source, rounded))
    if missing := [name for name in absent if not skeleton.is_optional(model, name)]:
        more = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
        raise ValueError(f"{listing} lacks {missing[0]!r}{more}, which {CONFIG} calls for")
    check_unused(model, others | {part.key: part for s in sources.values() for part in s.parts})
    with skeleton.blaming(listing.with_name(CONFIG)):
        skeleton.compute_unstored(model, absent)
    return sorted(steps, key=lambda step: -math.prod(step.source.shape))


def _ties(model: PreTrainedModel) -> list[list[str]]:
    ties: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        ties.setdefault(id(tensor), []).append(name)
    return list(ties.values())


def _untie_unequal(
    model: PreTrainedModel, tie: list[str], sources: dict[str, Source]
) -> list[tuple[list[str], Source]]:
    """As in transformers, a file that holds different values overrules the config's tie."""
    found = {name: sources.pop(name) for name in tie if name in sources}
    first = next(iter(found.values()))
    apart = {name: x for name, x in found.items() if x is not first and not _equal(x, first)}
    for name in apart:
        skeleton.assign(model, [name], torch.empty_like(model.get_parameter_or_buffer(name)))
        model.all_tied_weights_keys.pop(name, None)
    together = [name for name in tie if name not in apart]
    return [(together, first), *(([name], source) for name, source in apart.items())]


def _equal(first: Source, second: Source) -> bool:
    # Equal codes may have different scales.
    if first.dtype != second.dtype or first.dtype in WEIGHT_DTYPES:
        return False
    return torch.equal(first.read(), second.read())


def _check_fit(model: PreTrainedModel, names: list[str], source: Source) -> None:
    wanted = model.get_parameter_or_buffer(names[0])
    is_marked = source.dtype in WEIGHT_DTYPES and source.shape == (*wanted.shape, 1)
    if source.shape != wanted.shape and not is_marked:
        raise source.error(
            f"has shape {list(source.shape)}, but {CONFIG} calls for {list(wanted.shape)}"
        )
    if source.dtype in WEIGHT_DTYPES:
        for name in names:
            layer, attribute = skeleton.owner(model, name)
            if not has_quantized_form(layer) or attribute not in weight_names(layer):
                raise source.error(f"is 8-bit, but {type(layer).__name__} needs a float {name!r}")
    elif wanted.is_floating_point() and not source.dtype.is_floating_point:
        raise source.error(f"is {source.dtype}, but the model needs floating-point values")
