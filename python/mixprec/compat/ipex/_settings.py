"""The process-wide settings of IPEX 2."""

import enum

from mixprec.compat.ipex import _toggles

FP32MathMode = enum.IntEnum("FP32MathMode", "FP32 TF32 BF32", start=0)


def check_device(device: object) -> None:
    if str(device) != "cpu":
        raise ValueError(f"device must be 'cpu', got {device!r}")


def set_fp32_math_mode(mode: FP32MathMode = FP32MathMode.FP32, device: str = "cpu") -> None:
    """With ``BF32``, float32 products and convolutions round their operands to bf16."""
    check_device(device)
    if FP32MathMode(mode) is FP32MathMode.TF32:
        raise NotImplementedError("mixprec has no TF32: use FP32MathMode.FP32 or .BF32")
    _toggles.change(bf16=mode == FP32MathMode.BF32)


def get_fp32_math_mode(device: str = "cpu") -> FP32MathMode:
    check_device(device)
    return FP32MathMode.BF32 if _toggles.current().bf16 else FP32MathMode.FP32


def enable_onednn_fusion(enabled: bool) -> None:
    _toggles.change(folds_batch_norms=bool(enabled))


def enable_auto_channels_last() -> None:
    """Our convolutions take either order, so no weight is rearranged."""


def disable_auto_channels_last() -> None:
    """See ``enable_auto_channels_last``."""
