"""Reading a checkpoint's config with care, and choosing the model's class."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from mixprec._hf.pretrained.files import CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, read_json

LAYER_COUNT = r"^(n|num)_\w*(layer|block)s?$|_layers$"
# transformers builds these parts before any tensor can be compared with the config, so a bad
# count would exhaust memory. The limits are a judgement, well above what real models have.
_MOST_PARTS = {LAYER_COUNT: 2048, "^num_labels$": 1 << 20}

# By peft's task_type. An adapter may bring a head that its base checkpoint lacks.
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """transformers checks few settings, so a bad one may raise anything."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{file} is not a valid config: {error!r}") from error


def read_config(
    folder: Path, model_class: Any, options: dict[str, Any]
) -> tuple[PreTrainedConfig, Any, Any]:
    """The config without its quantization_config, that section, and the options that are left."""
    file = folder / CONFIG
    content = read_json(file)
    _refuse_hub_kernels(file, content)
    _refuse_huge_counts(file, content)
    # A class may be the user's own, or take a part of the config, as CLIP's towers do.
    config_class = getattr(model_class, "config_class", None)
    if config_class is None and str(content.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{file}: transformers {transformers.__version__} has no model_type"
            f" {content.get('model_type')!r}, and code from a checkpoint is never run"
        )
    if (folder / GENERATION_CONFIG).is_file():  # transformers would pass over a damaged one.
        read_json(folder / GENERATION_CONFIG)
        with blaming(folder / GENERATION_CONFIG):
            transformers.GenerationConfig.from_pretrained(folder)
    with blaming(file):
        read = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
        read = config_class.from_pretrained if config_class else read
        config, left = read(folder, return_unused_kwargs=True, **options)
    if (given := left.pop("config", None)) is not None:
        if not isinstance(given, PreTrainedConfig):
            raise TypeError(f"config must be a config of transformers, got {given!r}")
        config = copy.deepcopy(given)
    parts = [vars(config), vars(config.get_text_config(decoder=True))]
    sections = [part.pop("quantization_config", None) for part in parts]
    parts[0].pop("transformers_weights", None)  # It could name any file.
    sections.append(parts[0].pop("compression_config", None))
    sections.append(content.get("quantization_config"))  # A tower's config lacks the model's.
    if (
        not any(sections) and (folder / MODELOPT_CONFIG).is_file()
    ):  # Older versions wrote only this.
        sections.append(read_json(folder / MODELOPT_CONFIG))
    return config, next(filter(None, sections), None), left


def _refuse_hub_kernels(file: Path, content: Any, is_implementation: bool = False) -> None:
    if isinstance(content, dict):
        for key, value in content.items():
            _refuse_hub_kernels(file, value, is_implementation or "_implementation" in key)
    elif is_implementation and "/" in str(content):
        raise ValueError(f"{file} asks for code from {content!r}, which is never run")


def _refuse_huge_counts(file: Path, content: dict[str, Any]) -> None:
    for key, value in content.items():
        if isinstance(value, dict):
            _refuse_huge_counts(file, value)
        for pattern, most in _MOST_PARTS.items():
            if type(value) is int and value > most and re.search(pattern, key):
                raise ValueError(f"{file}: {key} is {value}, over the limit of {most}")


def own_class(file: Path, config: PreTrainedConfig) -> type[PreTrainedModel]:
    if not isinstance(config.architectures, list) or not config.architectures:
        raise ValueError(f"{file} lists no architectures, so pass a model_class")
    found: Any = getattr(transformers, str(config.architectures[0]), None)
    if not isinstance(found, type) or not issubclass(found, PreTrainedModel):
        found = None
    # Some model types have a config of their own, and borrow another type's classes.
    base = transformers.MODEL_MAPPING.get(type(config), None)
    kinds = type(config), getattr(base, "config_class", None) or type(config)
    if found is None or not any(issubclass(kind, found.config_class or ()) for kind in kinds):
        raise ValueError(
            f"{file}: transformers has no architecture {config.architectures[0]!r} for the"
            f" model_type {config.model_type!r}, and code from a checkpoint is never run"
        )
    return found


def adapter_class(adapter: dict[str, Any]) -> Any:
    """The class that an adapter was made for, or None if it does not say."""
    mapping = adapter.get("auto_mapping")
    name = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    found = getattr(transformers, str(_TASK_CLASSES.get(str(adapter.get("task_type")), name)), None)
    return found if isinstance(found, type) and hasattr(found, "from_pretrained") else None
