"""From a file's keys to the model's names, by the rules that transformers has for each model."""

import copy
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

from mixprec._hf.pretrained.files import CONFIG, FileTensor

# Buffers that older versions of transformers saved.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
_SCALES = r"[._](weight|input|output|activation|q|k|v|kv)_(scale|zero_point|column|input|format)"
_NUMBER = r"\.\d+\."


class Rules(NamedTuple):
    """What transformers does to the keys of this model's files."""

    conversions: list[Any]
    # A quantized model is saved under its own names, which only another class must rename.
    is_as_saved: bool


def match(
    model: PreTrainedModel, rules: Rules, tensors: dict[str, FileTensor], names: Collection[str]
) -> tuple[dict[str, FileTensor], dict[str, FileTensor]]:
    """The tensor for each of ``names`` that has one, and by their keys those that are left."""
    renamings, converters = _by_kind(rules.conversions)
    converters = [] if rules.is_as_saved else converters
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    sources: dict[str, FileTensor] = {}
    others: dict[str, FileTensor] = {}
    groups: dict[str, list[tuple[str, FileTensor]]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        entry = tensors[key]
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        plain, _ = loading.rename_source_key(key, [], [], prefix, known)
        plain = key if key in known else plain
        if plain in known and (name not in known or rules.is_as_saved):
            name, pattern = plain, None
        if name not in known:
            others[key] = entry
        elif pattern is not None:
            groups.setdefault(name, []).append((pattern, entry))
        elif name in sources:
            raise entry.error(f"and {sources[name].key!r} are both the model's {name!r}")
        else:
            sources[name] = entry
    for name, group in groups.items():
        converter = next(rule for rule in converters if group[0][0] in rule.source_patterns)
        sources |= _rearranged(model, converter, name, group)
    return sources, others


def renamed(key: str, conversions: list[Any]) -> str:
    """As transformers reports a key that the model lacks."""
    return loading.rename_source_key(key, *_by_kind(conversions))[0]


def _by_kind(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [rule for rule in conversions if isinstance(rule, loading.WeightRenaming)]
    return renamings, [rule for rule in conversions if isinstance(rule, loading.WeightConverter)]


def _rearranged(
    model: PreTrainedModel,
    converter: loading.WeightConverter,
    first_name: str,
    group: list[tuple[str, FileTensor]],
) -> dict[str, FileTensor]:
    """Tensors that the model splits, joins or permutes. A run on meta tensors gives the shapes."""

    def convert(read: Callable[[FileTensor], Tensor]) -> dict[str, Tensor]:
        fresh: Any = copy.deepcopy(converter)
        for pattern, entry in group:
            fresh.add_tensor(first_name, entry.key, pattern, partial(read, entry))
        results = fresh.convert(first_name, model=model, config=model.config)
        return {name: v[0] if isinstance(v, list) else v for name, v in results.items()}

    def read(name: str) -> Tensor:
        return convert(lambda part: part.read())[name]

    parts = tuple(entry for _, entry in group)
    try:
        empties = convert(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
    except (RuntimeError, ValueError, LookupError) as error:
        raise parts[0].error(f"cannot be made into {first_name!r}: {error}") from error
    return {
        name: parts[0]._replace(
            dtype=x.dtype, shape=tuple(x.shape), read=partial(read, name), parts=parts
        )
        for name, x in empties.items()
    }


def unexpected(
    model: PreTrainedModel, rules: Rules, unused: dict[str, FileTensor], is_strict: bool
) -> dict[str, FileTensor]:
    """The unused tensors that deserve a warning: another task's head, as in BERT's checkpoints."""
    expected = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    left = {k: v for k, v in unused.items() if not any(re.search(p, k) for p in expected)}
    scales = {key: entry for key, entry in left.items() if re.search(_SCALES, key)}
    # Each check guesses another name for a tensor. If the model has that name, it is an error.
    checks = [(_siblings(scales), "it belongs to no 8-bit weight, or not to its scheme")]
    if is_strict:
        renumbered = {re.sub(_NUMBER, ".0.", key): entry for key, entry in left.items()}
        checks += [
            (renumbered, f"{CONFIG} describes fewer layers"),
            (_siblings(left), f"{CONFIG} describes a layer without it"),
        ]
    for guesses, reason in checks:
        if guesses and (found := match(model, rules, guesses, model.state_dict())[0]):
            raise next(iter(found.values())).error(f"is unused: {reason}")
    return left


def _siblings(tensors: dict[str, FileTensor]) -> dict[str, FileTensor]:
    return {key.rpartition(".")[0] + ".weight": entry for key, entry in tensors.items()}


def owner(model: Module, name: str) -> tuple[Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def assign(model: Module, names: list[str], value: Tensor) -> None:
    """Gives all the names one tensor, so tied weights stay tied."""
    old = getattr(*owner(model, names[0]))
    if isinstance(old, Parameter):
        value = Parameter(value, old.requires_grad)
    for name in names:
        setattr(*owner(model, name), value)
