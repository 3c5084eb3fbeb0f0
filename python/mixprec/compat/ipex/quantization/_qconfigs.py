"""IPEX's quantization settings, and what each means to ``mixprec.quantize``."""

import enum
import warnings
from typing import Any, NamedTuple

import torch
from torch.ao import quantization as ao

from mixprec._ops.frozen.int4 import check_group_size

WoqWeightDtype = enum.IntEnum("WoqWeightDtype", "INT8 INT4 NF4 FP8")
WoqLowpMode = enum.IntEnum("WoqLowpMode", "NONE FP16 BF16 INT8", start=0)
WoqWeightQScheme = enum.IntEnum("WoqWeightQScheme", "UNDEFINED ASYMMETRIC SYMMETRIC", start=0)
WoqActQuantMode = enum.IntEnum(
    "WoqActQuantMode",
    "NONE PER_TENSOR PER_IC_BLOCK PER_BATCH PER_BATCH_IC_BLOCK"
    " PER_TENSOR_SYM PER_IC_BLOCK_SYM PER_BATCH_SYM PER_BATCH_IC_BLOCK_SYM",
    start=-1,
)


class QConfigWoq(NamedTuple):
    """Weight-only settings. The observers and the cache have no effect."""

    activation: Any
    weight: Any
    lowp_mode: int
    act_quant_mode: int
    weight_dtype: int
    group_size: int
    cache_weight_for_large_batch: bool
    weight_qscheme: int


class Recipe(NamedTuple):
    """The first three are arguments of ``mixprec.quantize``."""

    precision: str
    activations: str | None
    group_size: int | None = None
    # IPEX calibrates for it, and then covers convolutions as well as Linear layers.
    calibrates: bool = False
    # Each layer's input gets a copy.
    observer: Any = None


_WEIGHTS = ao.PerChannelMinMaxObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_channel_symmetric
)
default_static_qconfig = ao.QConfig(ao.HistogramObserver.with_args(reduce_range=False), _WEIGHTS)
default_dynamic_qconfig = ao.QConfig(
    ao.PlaceholderObserver.with_args(dtype=torch.float32, is_dynamic=True), _WEIGHTS
)


def _everywhere(qconfig: Any) -> ao.QConfigMapping:
    return ao.QConfigMapping().set_global(qconfig)


default_static_qconfig_mapping = _everywhere(default_static_qconfig)
default_dynamic_qconfig_mapping = _everywhere(default_dynamic_qconfig)


def get_smooth_quant_qconfig_mapping(
    alpha: float = 0.5,
    act_observer: Any = None,
    act_ic_observer: Any = None,
    wei_observer: Any = None,
    wei_ic_observer: Any = None,
    share_weight_observers: bool = True,
) -> ao.QConfigMapping:
    """int8 that withstands outlier features. Dynamic scales do that with nothing to tune."""
    warnings.warn(
        "in place of SmoothQuant, mixprec scales each row of the input and gives its outliers 16 "
        "bits: alpha, the observers and the calibration have no effect",
        stacklevel=2,
    )
    return _everywhere(Recipe("int8", "dynamic", calibrates=True))


def get_weight_only_quant_qconfig_mapping(
    *,
    weight_dtype: Any = WoqWeightDtype.INT8,
    lowp_mode: int = WoqLowpMode.NONE,
    act_quant_mode: int = WoqActQuantMode.PER_BATCH_IC_BLOCK_SYM,
    group_size: int = -1,
    weight_qscheme: int = WoqWeightQScheme.UNDEFINED,
) -> ao.QConfigMapping:
    """``lowp_mode`` is the lowest precision allowed, and only ``INT8`` rounds the inputs."""
    older = {torch.qint8: WoqWeightDtype.INT8, torch.quint4x2: WoqWeightDtype.INT4}
    qconfig = QConfigWoq(
        ao.PlaceholderObserver.with_args(dtype=torch.float32),
        _WEIGHTS,
        lowp_mode,
        act_quant_mode,
        older.get(weight_dtype, weight_dtype),
        group_size,
        False,
        weight_qscheme,
    )
    _weight_only_recipe(qconfig)  # It raises now, before a large model is loaded.
    return _everywhere(qconfig)


def _weight_only_recipe(qconfig: QConfigWoq) -> Recipe:
    dtype, scheme = WoqWeightDtype(qconfig.weight_dtype), WoqWeightQScheme(qconfig.weight_qscheme)
    activations = "dynamic" if WoqLowpMode(qconfig.lowp_mode) is WoqLowpMode.INT8 else None
    WoqActQuantMode(qconfig.act_quant_mode)
    size = None if qconfig.group_size == -1 else qconfig.group_size
    if dtype is WoqWeightDtype.INT4 and scheme is WoqWeightQScheme.SYMMETRIC:
        raise NotImplementedError("4-bit weights have zero points: leave out weight_qscheme")
    if dtype is WoqWeightDtype.NF4:
        raise NotImplementedError("mixprec has no NF4 weights: use WoqWeightDtype.INT4")
    if dtype is not WoqWeightDtype.INT4 and (
        size is not None or scheme is WoqWeightQScheme.ASYMMETRIC
    ):
        raise NotImplementedError(
            "8-bit weights are symmetric, with one scale for each output: leave out group_size "
            "and weight_qscheme, or use WoqWeightDtype.INT4"
        )
    if size is not None:
        check_group_size(size)
    return Recipe(dtype.name.lower(), activations, size)


def recipe_of(configure: Any) -> Recipe:
    """As in IPEX, only the global entry of a mapping counts."""
    qconfig = configure.global_qconfig if isinstance(configure, ao.QConfigMapping) else configure
    if isinstance(qconfig, Recipe):
        return qconfig
    if isinstance(qconfig, QConfigWoq):
        return _weight_only_recipe(qconfig)
    if not isinstance(qconfig, ao.QConfig):
        raise TypeError(f"expected a QConfig, or a mapping with a global one, got {qconfig!r}")
    inputs, weights = qconfig.activation(), qconfig.weight()
    if not (
        isinstance(weights, ao.MinMaxObserver | ao.PerChannelMinMaxObserver)
        and weights.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
        and weights.quant_max == 127
    ):
        raise NotImplementedError(
            f"weights take a symmetric min-max observer with qint8's whole range, got {weights!r}"
        )
    if weights.qscheme == torch.per_tensor_symmetric:  # No error: torch's own default asks for it.
        warnings.warn("weights get a scale for each output, not one per tensor", stacklevel=3)
    if isinstance(inputs, ao.PlaceholderObserver):
        return Recipe("int8", "dynamic" if inputs.is_dynamic else None)
    if not (
        isinstance(inputs, ao.UniformQuantizationObserverBase)
        and inputs.qscheme in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        and inputs.dtype in (torch.quint8, torch.qint8)
    ):
        raise NotImplementedError(
            f"static inputs take a per-tensor observer of quint8 or qint8, got {inputs!r}"
        )
    return Recipe("int8", "static", calibrates=True, observer=inputs)
