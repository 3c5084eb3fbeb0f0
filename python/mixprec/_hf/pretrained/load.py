"""The checks that ``mixprec.from_pretrained`` makes around transformers' own loading."""

import os
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mixprec._hf.pretrained import files
from mixprec._hf.pretrained.config import (
    LAYER_COUNT,
    adapter_class,
    blaming,
    own_class,
    read_config,
)
from mixprec._hf.pretrained.loader import Loader
from mixprec._hf.pretrained.own_format import is_own_format
from mixprec._hf.pretrained.plan import Checkpoint
from mixprec._hf.pretrained.quantizer import QuantizationConfig
from mixprec._hf.pretrained.request import HALF_DTYPES, Request

# transformers patches its classes and torch while it loads. Two threads would leave them patched.
_loading = threading.RLock()


def load(
    name: str | os.PathLike[str],
    subfolder: str,
    revision: str | None,
    hub: dict[str, Any],
    request: Request,
    dtype: torch.dtype | str | None,
    model_class: Any,
    options: dict[str, Any],
) -> Any:
    variant = options.get("variant")
    found = files.locate(name, subfolder, variant, revision=revision, **hub)
    folder, adapter = found.path, None
    if (folder / files.ADAPTER_CONFIG).is_file():
        files.require_safetensors(folder / files.ADAPTER)
        settings = files.read_json(folder / files.ADAPTER_CONFIG)
        model_class = model_class or adapter_class(settings)
        if not (folder / files.CONFIG).is_file():  # Beside its base, transformers loads it.
            adapter, name = folder, _base_name(folder, settings)
            found = files.locate(name, "", variant, revision=settings.get("revision"), **hub)
            folder = found.path

    # A user who changes the model's shape expects tensors to be missing or left over.
    is_reshaped = options.get("ignore_mismatched_sizes") or options.get("config") is not None
    is_reshaped = is_reshaped or any(re.search(LAYER_COUNT, option) for option in options)
    dtype = dtype or options.pop("torch_dtype", None)
    config, section, options = read_config(folder, model_class, options)
    with _loading, ExitStack() as stack, torch.inference_mode(False):
        listing, tensors = files.open_folder(found, stack)
        if found.lacks_metadata:  # Any shard will do for transformers, since we read them all.
            config.transformers_weights = next(iter(found.shards.values()))
        if dtype is None and request.dtype in HALF_DTYPES:
            dtype = request.dtype
        elif dtype is None:
            is_saved = is_own_format(tensors) and isinstance(config.dtype, torch.dtype)
            dtype = config.dtype if is_saved else torch.float32
        loader = Loader(request, section, Checkpoint(listing, tensors, not is_reshaped))
        quantization = QuantizationConfig()
        quantization._loader = loader
        options = {"use_kernels": False, **options, "trust_remote_code": False}
        model_class = model_class or own_class(folder / files.CONFIG, config)
        try:
            result = model_class.from_pretrained(
                folder, config=config, dtype=dtype, quantization_config=quantization, **options
            )
        except Exception as error:
            if loader.has_model or (isinstance(error, TypeError) and "keyword" in str(error)):
                raise
            with blaming(folder / files.CONFIG):
                raise
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    loader.warn(model, stacklevel=3)
    if adapter is not None:
        with torch.inference_mode(False):
            model.load_adapter(str(adapter), options.get("adapter_name"))
    return result


def _base_name(adapter: Path, settings: dict[str, Any]) -> str:
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(f"{adapter / files.ADAPTER_CONFIG} names no base model")
    return name
