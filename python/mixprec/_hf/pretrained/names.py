"""From a file's keys to the model's names, by the rules that transformers has for each model."""

import copy
import re
import statistics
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
_SCALES = (
    r"[._](weight|proj|input|output|activation)_(scale|zero_point|column|input|format|order|g_idx)"
)
_CACHE = r"\.(q|k|v|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.output_scale$"
_OF_CACHE = "scales for a quantized cache, where mixprec keeps keys and values in floats"
# How DeepSeek's checkpoints, and those like them, count and name their extra layers.
_PREDICTOR_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_layers")
_PREDICTOR_KEY = r"\blayers\.(\d+)\.eh_proj\."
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
    known, converters = dict.fromkeys(names, True), _by_kind(rules.conversions)[1]
    sources: dict[str, FileTensor] = {}
    others: dict[str, FileTensor] = {}
    groups: dict[str, list[tuple[str, FileTensor]]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        entry = tensors[key]
        name, pattern = _name_for(model, rules, key, known)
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


def _name_for(
    model: PreTrainedModel, rules: Rules, key: str, known: dict[str, Any]
) -> tuple[str, str | None]:
    """And the pattern of the converter that takes the key, if one does."""
    (renamings, converters), prefix = _by_kind(rules.conversions), model.base_model_prefix
    converters = [] if rules.is_as_saved else converters
    name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
    plain = key if key in known else loading.rename_source_key(key, [], [], prefix, known)[0]
    is_plain = plain in known and (name not in known or rules.is_as_saved)
    return (plain, None) if is_plain else (name, pattern)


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

    def join(name: str, read: Callable[[FileTensor], Tensor] = lambda part: part.read()) -> Tensor:
        return convert(read)[name]

    parts = tuple(entry for _, entry in group)
    _check_experts(parts)
    try:
        empties = convert(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
    except (RuntimeError, ValueError, LookupError) as error:
        raise parts[0].error(f"cannot be made into {first_name!r}: {error}") from error
    return {
        name: parts[0]._replace(
            dtype=x.dtype,
            shape=tuple(x.shape),
            read=partial(join, name),
            parts=parts,
            join=partial(join, name),
        )
        for name, x in empties.items()
    }


def _check_experts(parts: tuple[FileTensor, ...]) -> None:
    """transformers stacks whatever it finds, in the order of the names."""
    kinds: dict[str, dict[int, FileTensor]] = {}
    for part in parts:
        if found := re.fullmatch(r"(.*\bexperts\.)(\d{1,6})(\..*)", part.key):
            kinds.setdefault(found[3], {})[int(found[2])] = part
    count = max(map(len, kinds.values()), default=0)
    for stack in kinds.values():
        usual = statistics.mode(part.shape for part in stack.values())
        for number, part in stack.items():
            if part.shape != usual:
                raise part.error(
                    f"has shape {list(part.shape)}, unlike the other experts' {list(usual)}"
                )
            if missing := set(range(count)) - stack.keys():
                key = part.key.replace(f"experts.{number}.", f"experts.{min(missing)}.")
                raise ValueError(f"{part.file}: {key!r} is missing")


def unexpected(
    model: PreTrainedModel, rules: Rules, unused: dict[str, FileTensor], is_strict: bool
) -> dict[str, FileTensor]:
    """The unused tensors that deserve a warning: another task's head, as in BERT's checkpoints."""
    left = _not_ignored(model, unused)
    scales = {key: entry for key, entry in left.items() if re.search(_SCALES, key)}
    # Each check guesses another name for a tensor. If the model has that name, it is an error.
    for key, entry in left.items():
        if key.endswith((".act.scales", ".gelu_impl.scales")):
            raise entry.error("is unused: no AWQ layer beside it has that many inputs")
    checks = [(_siblings(scales), "it belongs to no quantized weight, or not to its scheme")]
    if is_strict:
        renumbered = {re.sub(_NUMBER, ".0.", key): entry for key, entry in left.items()}
        checks += [
            (renumbered, f"{CONFIG} describes fewer layers"),
            (_siblings(left), f"{CONFIG} describes a layer without it"),
        ]
    known = dict.fromkeys(model.state_dict() if left else (), True)
    for guesses, reason in checks:
        for key in sorted(guesses, key=loading.dot_natural_key):
            if _name_for(model, rules, key, known)[0] in known:
                raise guesses[key].error(f"is unused: {reason}")
    return left


def set_aside(model: PreTrainedModel, unused: dict[str, FileTensor]) -> list[str]:
    """Takes out the tensors for features that transformers lacks too, and returns notes on them."""
    config, notes = model.config.get_text_config(decoder=True), []
    layers = getattr(config, "num_hidden_layers", None)
    counts = [getattr(config, name, None) for name in _PREDICTOR_COUNTS]
    numbers: list[Any] = [
        layers + at for x in counts if type(x) is type(layers) is int for at in range(min(x, 64))
    ]
    numbers += [found[1] for key in unused if (found := re.search(_PREDICTOR_KEY, key))]
    predictors = rf"\blayers\.({'|'.join(map(str, numbers))})\."
    for pattern, what in (predictors, "layers that predict further tokens"), (_CACHE, _OF_CACHE):
        if keys := [key for key in _not_ignored(model, unused) if re.search(pattern, key)]:
            first, *rest = map(unused.pop, keys)
            notes.append(f"{first.file}: {first.key!r} and {len(rest)} more are ignored: {what}")
    return notes


def _not_ignored(model: PreTrainedModel, unused: dict[str, FileTensor]) -> dict[str, FileTensor]:
    expected = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    return {k: v for k, v in unused.items() if not any(re.search(p, k) for p in expected)}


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
