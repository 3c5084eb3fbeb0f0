"""What the user asks of a load."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

from mixprec._core.numerics import Precision
from mixprec._core.selection import Patterns
from mixprec._ops.frozen import STATIC, WEIGHT_DTYPES
from mixprec._quantization import Calibration
from mixprec._quantization.quantize import ACTIVATIONS, parse_activations

HALVES = (torch.bfloat16, torch.float16)
_DTYPES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_LEAST_VERSIONS = {"transformers": (5, 27), "safetensors": (0, 8)}


class Request(NamedTuple):
    """None leaves a choice to the checkpoint."""

    dtype: torch.dtype | None = None
    activations: int | None = None
    calibration: Calibration | str | os.PathLike[str] | None = None
    include: Patterns = None
    exclude: Patterns = None

    def for_quantize(self) -> tuple[Any, ...]:
        """Its arguments after the precision."""
        names = {mode: name for name, mode in ACTIVATIONS.items()}
        activations = "dynamic" if self.activations is None else names[self.activations]
        return activations, self.calibration, self.include, self.exclude


def parse_request(
    precision: Precision | None,
    activations: str | None,
    calibration: Calibration | str | os.PathLike[str] | None,
    include: Patterns,
    exclude: Patterns,
) -> Request:
    dtype = _DTYPES.get(precision) if isinstance(precision, str) else precision
    if precision is not None and dtype not in (*HALVES, *WEIGHT_DTYPES):
        raise ValueError(
            "precision must be 'int8', 'fp8', 'bf16', 'fp16', a matching torch dtype or None,"
            f" got {precision!r}"
        )
    mode = None if activations == "auto" else parse_activations(activations)
    if dtype in HALVES and (mode is not None or calibration is not None):
        raise ValueError(f"activations and calibration apply only to 8 bits, got {precision!r}")
    if mode != STATIC and calibration is not None:
        raise ValueError(f"a calibration needs activations='static', got {activations!r}")
    return Request(dtype, mode, calibration, _reusable(include), _reusable(exclude))


def _reusable(patterns: Patterns) -> Patterns:
    return list(patterns) if isinstance(patterns, Iterator) else patterns


def check_packages() -> None:
    for package, least in _LEAST_VERSIONS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            version = "none"
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
            raise ImportError(
                f"loading a pretrained model needs {package} {least[0]}.{least[1]} or later, found"
                f" {version}; run: pip install 'mixprec[pretrained]'"
            )
