"""The model that a config describes, with its stored tensors still on the meta device."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops

from .files import CONFIG, GENERATION_CONFIG, read_json

# Inference reads neither, and well-known checkpoints lack them.
_OPTIONAL = (r"\.num_batches_tracked$", r"(^|\.)masked_spec_embed$")

# Each is built before any tensor can be compared with it.
_MOST_PARTS = {r"^(n|num)_\w*(layer|block)s?$|_layers$": 2048, "^num_labels$": 1 << 20}


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """transformers checks few settings, so a bad one may raise anything."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{file} is not a valid config: {error!r}") from error


def read_config(folder: Path) -> tuple[PreTrainedConfig, Any]:
    """The config without its quantization_config, and that section."""
    file = folder / CONFIG
    content = read_json(file)
    _refuse_hub_kernels(file, content)
    _refuse_huge_counts(file, content)
    if str(content.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{file}: transformers {transformers.__version__} has no model_type"
            f" {content.get('model_type')!r}, and code from a checkpoint is never run"
        )
    with blaming(file):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text_config = config.get_text_config(decoder=True)
        sections = [vars(part).pop("quantization_config", None) for part in (config, text_config)]
    return config, sections[0] or sections[1] or vars(config).pop("compression_config", None)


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


def build(folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    model_class = _model_class(folder / CONFIG, config)
    with blaming(folder / CONFIG), torch.device("meta"), meta_device_safe_creation_ops():
        model = model_class._from_config(config, dtype=dtype)
    # Some models overflow unless a few of their layers stay wide.
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wide)
    if model.can_generate():
        model.generation_config = _generation_config(folder)
    return model.eval()


def _generation_config(folder: Path) -> Any:
    if (folder / GENERATION_CONFIG).is_file():
        read_json(folder / GENERATION_CONFIG)
        with blaming(folder / GENERATION_CONFIG):
            return transformers.GenerationConfig.from_pretrained(folder)
    # Older configs hold the settings themselves, and the config class drops them.
    with blaming(folder / CONFIG):
        return transformers.GenerationConfig.from_pretrained(
            folder, config_file_name=CONFIG, _from_model_config=True
        )


def _model_class(file: Path, config: PreTrainedConfig) -> type[PreTrainedModel]:
    if not isinstance(config.architectures, list) or not config.architectures:
        raise ValueError(f"{file} lists no architectures, so the model's class is unknown")
    found: Any = getattr(transformers, str(config.architectures[0]), None)
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    if not is_model or not isinstance(config, found.config_class or ()):
        raise ValueError(
            f"{file}: transformers has no architecture {config.architectures[0]!r} for the"
            f" model_type {config.model_type!r}, and code from a checkpoint is never run"
        )
    return found


def is_optional(model: PreTrainedModel, name: str) -> bool:
    patterns = [*_OPTIONAL, *(model._keys_to_ignore_on_load_missing or ())]
    return any(re.search(pattern, name) for pattern in patterns)


def compute_unstored(model: PreTrainedModel, absent: list[str]) -> None:
    """Fill the absent tensors, and buffers such as rotary tables, as the model itself would."""
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        tensor._is_hf_initialized = name not in absent
    unsaved = [n for n, _ in model.named_buffers(remove_duplicate=False) if n not in tensors]
    for name in [*absent, *unsaved]:
        empty = model.get_parameter_or_buffer(name)
        assign(model, [name], torch.zeros(empty.shape, dtype=empty.dtype, device="cpu"))
    model.initialize_weights()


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
