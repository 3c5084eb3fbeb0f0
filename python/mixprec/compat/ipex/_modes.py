"""The calls of IPEX 1.x that set several toggles at once."""

import contextlib
import os
import warnings
from typing import Any

import torch

from mixprec.compat.ipex import _toggles
from mixprec.compat.ipex.conf import INT8_DTYPES, AmpConf

_RUNNING_MODES = ("inference", "training", "calibration")


def _precision_flags(dtype: torch.dtype | None) -> dict[str, Any]:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"mixed_dtype must be a torch dtype or None, got {dtype!r}")
    if dtype not in (None, torch.float32, torch.bfloat16, *INT8_DTYPES):
        warnings.warn(f"there is no toggle for {dtype}, so mixed precision is off", stacklevel=3)
    return {"bf16": dtype == torch.bfloat16, "int8": dtype in INT8_DTYPES}


def enable_auto_mix_precision(
    mixed_dtype: torch.dtype | None = torch.bfloat16,
    train: bool = False,
    configure_file: str | os.PathLike[str] | None = None,
) -> None:
    """Run float32 models in bf16 or int8 from now on, in every thread. None turns that off."""
    _enable(_precision_flags(mixed_dtype), train, configure_file)


def enable_auto_optimization(mixed_dtype: torch.dtype | None = None, train: bool = False) -> None:
    kernels = {} if mixed_dtype is None else {"uses_our_kernels": True}
    _enable(_precision_flags(mixed_dtype) | kernels, train, None)


def _enable(fields: dict[str, Any], train: bool, configure_file: Any) -> None:
    if fields["int8"] and configure_file is not None:
        fields.update(table=_toggles.read_table(configure_file), calibrating=False)
    elif fields["int8"]:
        warnings.warn(
            "int8 has no configure_file: do a calibration first, or scales will be dynamic",
            stacklevel=3,
        )
    _toggles.change(**fields, training=bool(train))


def get_auto_mix_precision() -> torch.dtype | None:
    toggles = _toggles.current()
    return torch.bfloat16 if toggles.bf16 else torch.int8 if toggles.int8 else None


class AutoMixPrecision(contextlib.ContextDecorator):
    """Sets the toggles, for every thread, during a ``with`` block or a decorated call."""

    def __init__(self, conf: AmpConf | torch.dtype | None, running_mode: str = "inference") -> None:
        self.mixed_dtype = conf.dtype if isinstance(conf, AmpConf) else conf
        self.running_mode = running_mode
        self._fields = _precision_flags(self.mixed_dtype)
        if running_mode not in _RUNNING_MODES:
            raise ValueError(f"running_mode must be one of {_RUNNING_MODES}, got {running_mode!r}")
        self._fields["training"] = running_mode == "training"
        if self._fields["int8"]:
            self._fields["calibrating"] = running_mode == "calibration"
            if isinstance(conf, AmpConf):
                self._fields["table"] = conf._table
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        if self._fields["int8"] and self._fields["training"]:
            raise AssertionError("int8 runs in 'inference' or 'calibration' mode, not 'training'")
        block = contextlib.ExitStack()
        try:
            block.enter_context(_toggles.changed(**self._fields))
            self._entered.append(block)
        except BaseException:
            block.close()
            raise

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)
