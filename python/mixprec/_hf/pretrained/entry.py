"""``from_pretrained``. It can be imported without transformers."""

import os
from typing import Any

import torch

from mixprec._core.numerics import FLOAT_DTYPES, Precision
from mixprec._core.selection import Patterns
from mixprec._hf.pretrained.request import check_packages, parse_request
from mixprec._quantization import Calibration

_DTYPE_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: Precision | None = None,
    activations: str | None = "auto",
    calibration: Calibration | str | os.PathLike[str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    group_size: int | None = None,
    dtype: torch.dtype | str | None = None,
    model_class: type | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    **options: Any,
) -> Any:
    """Load a transformers model in eval mode, rounding one tensor at a time to ``precision``.

    With "int8", "int4" or "fp8" the result is that of ``quantize``, and with "bf16" or "fp16" that
    of ``convert`` on a model of that dtype. Weights that are stored at 8 or 4 bits are kept bit for
    bit, and need no ``precision``. ``activations="auto"`` follows the checkpoint, or is "dynamic".
    ``dtype`` is that of the activations and of the tensors that are not quantized.

    ``model_class`` is a model class or an auto class, by default the checkpoint's own. ``options``
    go to its ``from_pretrained``. A peft adapter's folder gives its base with the adapter loaded.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder must be a str or a path, got {name_or_folder!r}")
    request = parse_request(precision, activations, calibration, include, exclude, group_size)
    dtype = _DTYPE_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto", *FLOAT_DTYPES):
        raise ValueError(f"dtype must be 'auto' or one of {FLOAT_DTYPES}, got {dtype!r}")
    if model_class is not None and not (
        isinstance(model_class, type) and hasattr(model_class, "from_pretrained")
    ):
        raise TypeError(f"model_class must be a class of transformers, got {model_class!r}")
    if options.pop("gguf_file", None):
        raise ValueError("mixprec.from_pretrained takes no gguf_file: GGUF is not supported")
    for option in ("trust_remote_code", "quantization_config", "state_dict"):
        if options.pop(option, None):
            raise ValueError(
                f"mixprec.from_pretrained takes no {option}; call transformers' own"
                " from_pretrained with quantization_config=mixprec.QuantizationConfig(...)"
            )
    check_packages()

    from mixprec._hf.pretrained.load import load

    hub = {"cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
    hub["force_download"] = options.pop("force_download", False)
    return load(name_or_folder, subfolder, revision, hub, request, dtype, model_class, options)
