"""Where each tensor of the model comes from, settled and checked before the weights are read."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from mixprec._hf.pretrained import own_format
from mixprec._hf.pretrained.files import CONFIG, FileTensor
from mixprec._hf.pretrained.names import Rules, assign, match, owner, set_aside, unexpected
from mixprec._hf.pretrained.packed import present_as_plain
from mixprec._hf.pretrained.published import read_published
from mixprec._hf.pretrained.scales import Companions
from mixprec._hf.pretrained.schemes import Declarations
from mixprec._hf.quantization_config import UNRENAMED, is_ours
from mixprec._ops.frozen import WEIGHT_DTYPES
from mixprec._quantization.layers import rows_of
from mixprec.nn._conversion.kinds import has_quantized_form, weight_names

# Inference reads neither, and well-known checkpoints lack them.
_OPTIONAL = (r"\.num_batches_tracked$", r"(^|\.)masked_spec_embed$")


class Checkpoint(NamedTuple):
    listing: Path
    tensors: dict[str, FileTensor]
    # Whether a missing, misshapen or surplus tensor is an error. If not, transformers decides.
    is_strict: bool


class Planned(NamedTuple):
    """One tensor, with all its names in the model."""

    names: list[str]
    source: FileTensor
    rounded: own_format.Rounded | None
    # Whether transformers computes it, so that it can be read only after transformers' turn.
    is_computed: bool = False


def plan(
    model: PreTrainedModel, checkpoint: Checkpoint, section: Any, conversions: list[Any]
) -> tuple[list[Planned], dict[str, FileTensor], list[str]]:
    """The tensors to read, those left unused, and notes. ``section`` is the quantization_config.

    The largest comes first, so that its float copy is gone before the model has grown.
    """
    listing, tensors, is_strict = checkpoint
    is_own = own_format.is_own_format(tensors)
    declarations = Declarations(listing.with_name(CONFIG), None if is_ours(section) else section)
    unrenamed = section.get(UNRENAMED) if is_own and is_ours(section) else None
    saved_as = (model.config.architectures or [None])[0]
    rules = Rules(conversions, isinstance(unrenamed, list) and saved_as in unrenamed)
    own_format.mark_4_bits(tensors)
    present_as_plain(tensors, declarations.packing)
    names = [*model.state_dict(), *(own_format.own_names(model) if is_own else [])]
    sources, others = match(model, rules, tensors, names)
    planned, absent, companions = [], [], Companions(others)
    for tie in _ties(model):
        if not sources.keys().isdisjoint(tie):
            for names, source in _untie_unequal(model, tie, sources):
                if not _fits(model, names, source, is_strict):
                    own_format.take_own(names, sources)
                elif is_own:
                    rounded = own_format.read_own(model, names, source, sources)
                    planned.append(Planned(names, source, rounded))
                else:
                    rounded = read_published(model, names, source, companions, declarations)
                    planned.append(Planned(names, source, rounded))
        elif _is_never_saved(model, tie[0]):
            planned.append(_computed(model, checkpoint, tie, sources))
        else:
            absent += tie
    if is_strict and (missing := [name for name in absent if not _is_optional(model, name)]):
        if stray := next((x for k, x in others.items() if x.is_codes and ".experts." in k), None):
            raise stray.error(
                "is quantized, in experts that do not follow transformers' experts interface"
            )
        more = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
        raise ValueError(f"{listing} lacks {missing[0]!r}{more}, which {CONFIG} calls for")
    others |= {part.key: part for source in sources.values() for part in source.parts or [source]}
    planned.sort(key=lambda item: -math.prod(item.source.shape))
    notes = set_aside(model, others)
    return planned, unexpected(model, rules, others, is_strict), notes


def _ties(model: PreTrainedModel) -> list[list[str]]:
    """The names of each tensor. It ties weights first, which transformers does only later."""
    for target, source in model.all_tied_weights_keys.items():
        setattr(*owner(model, target), model.get_parameter_or_buffer(source))
    ties: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not name.endswith("_extra_state"):
            ties.setdefault(id(tensor), []).append(name)
    return list(ties.values())


def _untie_unequal(
    model: PreTrainedModel, tie: list[str], sources: dict[str, FileTensor]
) -> list[tuple[list[str], FileTensor]]:
    """As in transformers, a file that holds different values overrules the config's tie."""
    found = {name: sources.pop(name) for name in tie if name in sources}
    first = next(iter(found.values()))
    apart = {name: x for name, x in found.items() if x is not first and not _equal(x, first)}
    for name in apart:
        assign(model, [name], torch.empty_like(model.get_parameter_or_buffer(name)))
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in apart or source in apart:
            del model.all_tied_weights_keys[target]
    together = [name for name in tie if name not in apart]
    return [(together, first), *(([name], source) for name, source in apart.items())]


def _equal(first: FileTensor, second: FileTensor) -> bool:
    # Equal codes may have different scales.
    if first.dtype != second.dtype or first.is_codes:
        return False
    return torch.equal(first.read(), second.read())


def _fits(model: PreTrainedModel, names: list[str], source: FileTensor, is_strict: bool) -> bool:
    wanted = model.get_parameter_or_buffer(names[0])
    shapes = [wanted.shape, (*wanted.shape, 1)][: 1 + source.is_codes]
    if (
        source.is_4_bit
        and has_quantized_form(layer := owner(model, names[0])[0])
        and wanted.dim() > 1
    ):
        rows, experts = rows_of(layer, torch.empty(wanted.shape, device="meta"))
        shapes = [rows.shape, wanted.shape][: 2 if experts and source.parts else 1]
    if source.shape not in shapes:
        if is_strict:
            raise source.error(
                f"has shape {list(source.shape)}, but {CONFIG} calls for {list(shapes[0])}"
            )
        return False
    if source.is_codes:
        for name in names:
            layer, attribute = owner(model, name)
            if not has_quantized_form(layer) or attribute not in weight_names(layer):
                bits, kind = 4 if source.is_4_bit else 8, type(layer).__name__
                raise source.error(f"is {bits}-bit, but {kind} needs a float {name!r}")
    elif wanted.is_floating_point() and not source.dtype.is_floating_point:
        raise source.error(f"is {source.dtype}, but the model needs floating-point values")
    return True


def _is_never_saved(model: PreTrainedModel, name: str) -> bool:
    """Such as Marian's sinusoidal positions, which are computed on loading."""
    return name in (model._keys_to_ignore_on_save or ())


def _computed(
    model: PreTrainedModel, checkpoint: Checkpoint, names: list[str], sources: dict[str, FileTensor]
) -> Planned:
    wanted = model.get_parameter_or_buffer(names[0])
    read = partial(model.get_parameter_or_buffer, names[0])
    source = FileTensor(checkpoint.listing, names[0], wanted.dtype, tuple(wanted.shape), read)
    if not any(name.startswith(names[0]) for name in sources):
        return Planned(names, source, None, True)
    # It was quantized, and only its scales were saved.
    dtypes = {entry.precision for entry in checkpoint.tensors.values()} & set(WEIGHT_DTYPES)
    source = source._replace(dtype=next(iter(dtypes - {torch.int8}), torch.int8))
    return Planned(names, source, own_format.requantize(model, names, source, sources), True)


def _is_optional(model: PreTrainedModel, name: str) -> bool:
    patterns = [*_OPTIONAL, *(model._keys_to_ignore_on_load_missing or ())]
    if type(model).__name__ not in (model.config.architectures or ()):  # It brings a new head.
        patterns.append(r"(^|\.)pooler\.")
        if model.base_model is not model:
            patterns.append(rf"^(?!{re.escape(model.base_model_prefix)}\.)")
    return any(re.search(pattern, name) for pattern in patterns)
