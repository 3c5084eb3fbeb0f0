"""``ipex.core``: the process-wide toggles of IPEX 1.x."""

from collections.abc import Callable
from typing import Any

from mixprec.compat.ipex import _toggles

__all__ = [
    "add_indicators",
    "calibration_reset",
    "clear_indicators",
    "disable_auto_dnnl",
    "disable_int8_calibration",
    "disable_jit_opt",
    "disable_mix_bf16_fp32",
    "disable_mix_int8_fp32",
    "enable_auto_dnnl",
    "enable_int8_calibration",
    "enable_jit_opt",
    "enable_mix_bf16_fp32",
    "enable_mix_int8_fp32",
    "get_auto_dnnl",
    "get_int8_calibration",
    "get_int8_configures",
    "get_jit_opt",
    "get_mix_bf16_fp32",
    "get_mix_int8_fp32",
    "get_train",
    "load_indicators_file",
    "set_execution_mode",
]


def _flag(field: str) -> tuple[Callable[[], None], Callable[[], None], Callable[[], bool]]:
    def enable() -> None:
        _toggles.change(**{field: True})

    def disable() -> None:
        _toggles.change(**{field: False})

    def get() -> bool:
        return getattr(_toggles.current(), field)

    return enable, disable, get


enable_mix_bf16_fp32, disable_mix_bf16_fp32, get_mix_bf16_fp32 = _flag("bf16")
enable_mix_int8_fp32, disable_mix_int8_fp32, get_mix_int8_fp32 = _flag("int8")
enable_int8_calibration, disable_int8_calibration, get_int8_calibration = _flag("calibrating")
enable_jit_opt, disable_jit_opt, get_jit_opt = _flag("folds_batch_norms")
enable_auto_dnnl, disable_auto_dnnl, get_auto_dnnl = _flag("uses_our_kernels")


def set_execution_mode(train: bool) -> None:
    """IPEX keeps float32 weights only for training. Here they are kept in both modes."""
    if train not in (True, False):
        raise TypeError(f"train must be True or False, got {train!r}")
    _toggles.change(training=bool(train))


def get_train() -> bool:
    return _toggles.current().training


def calibration_reset() -> None:
    """This thread's next call is the first of a forward pass."""
    _toggles.forget_run()


def add_indicators() -> None:
    """Turn the recorded ranges into scales, and drop the ranges."""
    _toggles.current().table.drop_ranges()


def clear_indicators() -> None:
    _toggles.change(table=_toggles.ScaleTable())


def get_int8_configures() -> Any:
    """The scales in force, as the contents of a calibration file."""
    return _toggles.table_document(_toggles.current().table)


def load_indicators_file(configures: Any) -> None:
    """Takes a calibration file's parsed JSON, not its path."""
    _toggles.change(table=_toggles.parse_table(configures, "the loaded indicators"))
