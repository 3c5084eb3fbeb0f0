"""From a file's keys to the model's names, by the rules that transformers has for each model."""

import copy
import re
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from .files import CONFIG, Entry

# Buffers that older versions of transformers saved.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
_SCALES = r"[._](weight|input|output|activation|q|k|v|kv)_(scale|zero_point|column|input|format)"
_NUMBER = r"\.\d+\."


class Source(NamedTuple):
    """A tensor as the model wants it, and the stored ones that it is made of."""

    parts: list[Entry]
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    is_rearranged: bool = False

    def error(self, problem: str) -> ValueError:
        return self.parts[0].error(problem)


def match(
    model: PreTrainedModel, tensors: dict[str, Entry], names: Collection[str]
) -> tuple[dict[str, Source], dict[str, Entry]]:
    """Sources for those ``names`` that have one, and the tensors that are left."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known = dict.fromkeys(names, True)
    sources: dict[str, Source] = {}
    others: dict[str, Entry] = {}
    groups: dict[str, list[tuple[str, Entry]]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        entry, prefix = tensors[key], model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name not in known:
            others[key] = entry
        elif pattern is not None:
            groups.setdefault(name, []).append((pattern, entry))
        elif name in sources:
            raise entry.error(f"and {sources[name].parts[0].key!r} are both the model's {name!r}")
        else:
            sources[name] = Source([entry], entry.dtype, entry.shape, entry.read)
    for name, group in groups.items():
        converter = next(rule for rule in converters if group[0][0] in rule.source_patterns)
        sources |= _rearranged(model, converter, name, group)
    return sources, others


def _rearranged(
    model: PreTrainedModel,
    converter: loading.WeightConverter,
    first_name: str,
    group: list[tuple[str, Entry]],
) -> dict[str, Source]:
    """Tensors that the model splits, joins or permutes. A run on meta tensors gives the shapes."""

    def convert(read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        fresh: Any = copy.deepcopy(converter)
        for pattern, entry in group:
            fresh.add_tensor(first_name, entry.key, pattern, partial(read, entry))
        results = fresh.convert(first_name, model=model, config=model.config)
        return {name: v[0] if isinstance(v, list) else v for name, v in results.items()}

    def read(name: str) -> Tensor:
        return convert(lambda part: part.read())[name]

    parts = [entry for _, entry in group]
    try:
        empties = convert(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
    except (RuntimeError, ValueError, LookupError) as error:
        raise parts[0].error(f"cannot be made into {first_name!r}: {error}") from error
    return {
        name: Source(parts, empty.dtype, tuple(empty.shape), partial(read, name), True)
        for name, empty in empties.items()
    }


def check_unused(model: PreTrainedModel, unused: dict[str, Entry]) -> None:
    """Only another task's head, as in BERT's checkpoints, may be left over."""
    expected = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    left = {k: v for k, v in unused.items() if not any(re.search(p, k) for p in expected)}
    for key, entry in left.items():
        if re.search(_SCALES, key):
            raise entry.error("is unused: it belongs to no 8-bit weight, or not to its scheme")
    renumbered = {re.sub(_NUMBER, ".0.", key): entry for key, entry in left.items()}
    siblings = {key.rpartition(".")[0] + ".weight": entry for key, entry in left.items()}
    for guesses, lack in ((renumbered, "fewer layers"), (siblings, "a layer without it")):
        if guesses and (found := match(model, guesses, model.state_dict())[0]):
            raise next(iter(found.values())).error(f"is unused: {CONFIG} describes {lack}")
    if left:
        file = next(iter(left.values())).file
        warnings.warn(f"{type(model).__name__} does not use {list(left)} of {file}", stacklevel=5)
