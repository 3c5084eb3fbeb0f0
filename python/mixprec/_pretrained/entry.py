"""``from_pretrained``: its arguments. Only this module can be imported without transformers."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

from .._arguments import Precision
from .._ops.frozen import STATIC, WEIGHT_DTYPES
from .._quantization import Calibration
from .._quantization.quantize import parse_activations
from .._selection import Patterns
from ..nn._layer import PARAMETER_DTYPES

_DTYPES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_LEAST_VERSIONS = {"transformers": (5, 27), "safetensors": (0, 8)}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: Precision | None = None,
    activations: str | None = "auto",
    calibration: Calibration | str | os.PathLike[str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> Any:
    """Load a transformers model in eval mode, rounding one tensor at a time to ``precision``.

    With "int8" or "fp8" the result is that of ``quantize``, and with "bf16" or "fp16" that of
    ``convert`` on a model of that dtype. Weights that are stored at 8 bits are kept bit for bit,
    and need no ``precision``. ``activations="auto"`` follows the checkpoint, or is "dynamic".
    ``dtype`` is that of the activations and of the tensors that are not quantized.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder must be a str or a path, got {name_or_folder!r}")
    target = _DTYPES.get(precision) if isinstance(precision, str) else precision
    if precision is not None and target not in (*_DTYPES.values(), *WEIGHT_DTYPES):
        raise ValueError(
            "precision must be 'int8', 'fp8', 'bf16', 'fp16', a matching torch dtype or None,"
            f" got {precision!r}"
        )
    mode = None if activations == "auto" else parse_activations(activations)
    if target in (torch.bfloat16, torch.float16) and (mode is not None or calibration is not None):
        raise ValueError(f"activations and calibration apply only to 8 bits, got {precision!r}")
    if mode != STATIC and calibration is not None:
        raise ValueError(f"a calibration needs activations='static', got {activations!r}")
    if dtype is not None and dtype not in PARAMETER_DTYPES:
        raise ValueError(f"dtype must be one of {PARAMETER_DTYPES}, got {dtype!r}")
    _check_packages()

    from .files import locate
    from .fill import Request
    from .load import load

    folder = locate(
        name_or_folder,
        subfolder,
        revision=revision,
        cache_dir=cache_dir,
        token=token,
        local_files_only=local_files_only,
    )
    request = Request(target, mode, calibration, _reusable(include), _reusable(exclude))
    return load(folder, os.fspath(name_or_folder), request, dtype)


def _reusable(patterns: Patterns) -> Patterns:
    return list(patterns) if isinstance(patterns, Iterator) else patterns


def _check_packages() -> None:
    for package, least in _LEAST_VERSIONS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            version = "none"
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
            raise ImportError(
                f"mixprec.from_pretrained needs {package} {least[0]}.{least[1]} or later, found"
                f" {version}; run: pip install 'mixprec[pretrained]'"
            )
