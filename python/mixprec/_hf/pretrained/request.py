"""What the user asks of a load."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch

from mixprec._core.numerics import DTYPES_16_BIT, Precision
from mixprec._core.selection import Patterns
from mixprec._ops.frozen import INT4, WEIGHT_DTYPES
from mixprec._quantization import Calibration
from mixprec._quantization.calibration import as_calibration
from mixprec._quantization.quantize import (
    PRECISIONS,
    check_calibration_is_used,
    parse_activations,
    parse_group_size,
)

HALF_DTYPES = (torch.bfloat16, torch.float16)
_PRECISIONS = PRECISIONS | DTYPES_16_BIT
_LEAST_VERSIONS = {"transformers": (5, 27), "safetensors": (0, 8)}


class Request(NamedTuple):
    """The defaults leave each choice to the checkpoint."""

    dtype: torch.dtype | None = None
    activations: str | None = "auto"
    calibration: Calibration | str | os.PathLike[str] | None = None
    include: Patterns = None
    exclude: Patterns = None
    group_size: int = 0


def parse_request(
    precision: Precision | None,
    activations: str | None,
    calibration: Calibration | str | os.PathLike[str] | None,
    include: Patterns,
    exclude: Patterns,
    group_size: int | None,
) -> Request:
    dtype = _PRECISIONS.get(precision) if isinstance(precision, str) else precision
    if precision is not None and dtype not in (*HALF_DTYPES, *WEIGHT_DTYPES, INT4):
        raise ValueError(
            "precision must be 'int8', 'int4', 'fp8', 'bf16', 'fp16', a matching torch dtype or"
            f" None, got {precision!r}"
        )
    if activations != "auto":
        parse_activations(activations)
    if dtype in HALF_DTYPES and (activations != "auto" or calibration is not None):
        raise ValueError(
            f"activations and calibration apply only to 8 bits or 4, got {precision!r}"
        )
    check_calibration_is_used(dtype, activations, calibration)
    if dtype is INT4 and calibration is not None:  # It is needed only after a long load.
        calibration = as_calibration(calibration)
    size = parse_group_size(dtype, group_size)
    return Request(dtype, activations, calibration, _reusable(include), _reusable(exclude), size)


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
