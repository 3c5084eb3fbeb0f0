"""``poptorch.Options`` and its enumerations."""

import copy
import enum
import functools
import warnings
from typing import Any, TypeVar

import torch

from mixprec.compat.poptorch import _placement
from mixprec.compat.poptorch._placement import ignored

_Self = TypeVar("_Self", bound="_Settings")


class OutputMode(enum.IntEnum):
    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


AnchorMode = OutputMode


class ReductionType(enum.IntEnum):
    Sum = 0
    Mean = 1
    NoReduction = 2


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise AssertionError(f"{name} must be a positive integer, got {value!r}")
    return value


class _Settings:
    """Attributes that only the setters change, and only until the options are in use."""

    _frozen = False

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{name} cannot be assigned: options change through their setters")

    def __getstate__(self) -> dict[str, Any]:
        """A copy can be edited again."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _set(self: _Self, **values: object) -> _Self:
        if self._frozen:
            raise AttributeError("options that a loader or a model uses are frozen: edit a clone()")
        vars(self).update(values)
        return self


class _Training(_Settings):
    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean
    automatic_loss_scaling = False
    setMeanAccumulationAndReplicationReductionStrategy = setConvolutionDithering = ignored

    def gradientAccumulation(self, gradient_accumulation: int) -> "_Training":
        return self._set(
            gradient_accumulation=_count("gradientAccumulation", gradient_accumulation)
        )

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> "_Training":
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"expected ReductionType.Mean or .Sum, got {reduction_type!r}")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setAutomaticLossScaling(self, enabled: bool) -> "_Training":
        return self._set(automatic_loss_scaling=bool(enabled))


class _Precision(_Settings):
    stochastic_rounding = False

    def setPartialsType(self, dtype: torch.dtype) -> "_Precision":
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(f"dtype must be torch.float or torch.half, got {dtype!r}")
        return self._warn_if(dtype == torch.float16, "this option has no effect: sums stay in fp32")

    def enableStochasticRounding(self, enabled: bool) -> "_Precision":
        return self._warn_if(
            enabled,
            "only the updates of 16-bit weights are rounded stochastically, as by "
            "mixprec.master_weights(..., stochastic_rounding=True)",
        )._set(stochastic_rounding=bool(enabled))

    def enableFloatingPointExceptions(self, enabled: bool) -> "_Precision":
        return self._warn_if(
            enabled, "this option has no effect: use torch.autograd.detect_anomaly()"
        )

    def _warn_if(self, differs: bool, message: str) -> "_Precision":
        if differs:
            warnings.warn(message, stacklevel=3)
        return self._set()


class Options(_Settings):
    """The settings that have a meaning on a CPU. Each setter returns its own object."""

    Training: _Training
    Precision: _Precision
    random_seed: int
    device_iterations = 1
    replication_factor = 1
    output_mode = OutputMode.Default
    output_return_period = 1
    broadcast_buffers = True
    _mode_in_use: OutputMode | None = None

    # These hold nothing, so all options share them.
    Jit = _placement.JitOptions()
    TensorLocations = _placement.TensorLocationOptions()
    _Popart = _placement.PopartOptions()

    setExecutionStrategy = setAvailableMemoryProportion = autoRoundNumIPUs = ignored
    useIpuModel = useIpuId = useOfflineIpuTarget = connectionType = ignored
    enableExecutableCaching = showCompilationProgressBar = relaxOptimizerAttributesChecks = ignored
    enableProfiling = logCycleCount = logDir = modelName = disableModuleNamescope = ignored
    enableStableNorm = ignored  # torch's norms always are.

    def __init__(self) -> None:
        self._set(Training=_Training(), Precision=_Precision())

    @functools.cached_property
    def Distributed(self) -> _placement.DistributedOptions:
        """It is made on first use, since older pickles lack it."""
        return _placement.DistributedOptions()

    @property
    def anchor_mode(self) -> OutputMode:
        """As up to PopTorch 2.3, the first model to use the options resolves ``Default``."""
        return self.output_mode if self._mode_in_use is None else self._mode_in_use

    @property
    def anchor_return_period(self) -> int:
        return self.output_return_period

    def deviceIterations(self, device_iterations: int) -> "Options":
        return self._set(device_iterations=_count("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> "Options":
        return self._set(replication_factor=_count("replicationFactor", replication_factor))

    def randomSeed(self, random_seed: int) -> "Options":
        """Also seeds torch, at once."""
        if type(random_seed) is not int:
            raise AssertionError(f"randomSeed must be an integer, got {random_seed!r}")
        self._set(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def outputMode(
        self, output_mode: OutputMode, output_return_period: int | None = None
    ) -> "Options":
        if not isinstance(output_mode, OutputMode):
            raise AssertionError(f"expected an OutputMode, got {output_mode!r}")
        periodic = output_mode is OutputMode.EveryN
        period = _count("the period of EveryN", output_return_period) if periodic else 1
        return self._set(output_mode=output_mode, output_return_period=period)

    def anchorMode(
        self, anchor_mode: OutputMode, anchor_return_period: int | None = None
    ) -> "Options":
        return self.outputMode(anchor_mode, anchor_return_period)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> "Options":
        """Without it, each replica keeps buffers of its own. The model holds replica 0's."""
        return self._set(broadcast_buffers=bool(broadcast_buffers))

    def enableSyntheticData(self, enabled: bool) -> "Options":
        if enabled:
            raise NotImplementedError("mixprec has no synthetic data: pass random tensors")
        return self

    def clone(self) -> "Options":
        return copy.deepcopy(self)


def freeze(options: Options, mode: OutputMode | None = None) -> None:
    for settings in (options, options.Training, options.Precision):
        vars(settings)["_frozen"] = True
    if options._mode_in_use is None:
        vars(options)["_mode_in_use"] = mode


def check_options(options: object) -> None:
    if not isinstance(options, Options):
        raise TypeError(f"options must be a poptorch.Options, got {type(options).__name__}")
    options.Distributed.check_launcher()
