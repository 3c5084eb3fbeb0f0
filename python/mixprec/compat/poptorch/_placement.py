"""Calls that say where and when IPUs do the work. They change no result, and so do nothing."""

import contextlib
import enum
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mixprec._tools.executor.launch import count_ranks

_T = TypeVar("_T")

AutoStage = enum.IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
ConnectionType = enum.IntEnum("ConnectionType", "Always OnDemand Never", start=0)
MeanReductionStrategy = enum.IntEnum("MeanReductionStrategy", "Running Post PostAndLoss", start=0)
OverlapMode = enum.Enum(
    "OverlapMode", "NoOverlap OverlapAccumulationLoop OverlapDeviceIterationLoop"
)
MatMulSerializationMode = enum.Enum(
    "MatMulSerializationMode", "InputChannels ReducingDim OutputChannels Disabled"
)


def ignored(self: _T, *args: Any, **kwargs: Any) -> _T:
    """Has no effect on a CPU. It returns its object, for chaining."""
    return self


class _Plan:
    def __init__(self, *parts: Any) -> None:
        pass


class Stage(_Plan):
    ipu = ignored


class Phase(_Plan):
    ipus = ignored

    def stage(self, idx: int) -> Stage:
        return Stage()


class PipelinedExecution(_Plan):
    def stage(self, block_id: str) -> Stage:
        return Stage()


class ShardedExecution(PipelinedExecution):
    pass


class ParallelPhasedExecution(PipelinedExecution):
    useSeparateBackwardPhase = ignored

    def phase(self, phase: int) -> Phase:
        return Phase()


class SerialPhasedExecution(ParallelPhasedExecution):
    pass


class TensorLocationSettings:
    useOnChipStorage = useReplicatedTensorSharding = useIOTilesToLoad = useIOTilesToStore = ignored
    minElementsForOffChip = minElementsForReplicatedTensorSharding = ignored


class TensorLocationOptions:
    setActivationLocation = setWeightLocation = numIOTiles = ignored
    setOptimizerLocation = setAccumulatorLocation = ignored


class JitOptions:
    traceModel = ignored


class PopartOptions:
    """Some of PopART's options change results, so only those known not to are accepted."""

    _HARMLESS = (
        "accumulateOuterFragmentSettings",
        "autoRecomputation",
        "decomposeGradSum",
        "defaultBufferingDepth",
        "defaultPrefetchBufferingDepth",
        "disableGradAccumulationTensorStreams",
        "enableOutlining",
        "engineOptions",
        "outlineThreshold",
        "rearrangeAnchorsOnHost",
        "saveInitializersToFile",
        "scheduleNonWeightUpdateGradientConsumersEarly",
        "subgraphCopyingStrategy",
    )
    setPatterns = setEngineOptions = ignored

    def set(self, key: str, value: object) -> "PopartOptions":
        if key.partition(".")[0] not in self._HARMLESS:
            raise NotImplementedError(f"PopART's {key!r} may change results, and mixprec lacks it")
        return self


class DistributedOptions:
    """There is one process as far as the data goes: each rank is given the whole batch."""

    processId, numProcesses = 0, 1
    _is_configured = False

    def disable(self) -> "DistributedOptions":
        return self.configureProcessId(0, 1)

    def configureProcessId(self, process_id: int, num_processes: int) -> "DistributedOptions":
        if (process_id, num_processes) != (0, 1):
            raise NotImplementedError(
                "mixprec does not divide the data among processes: raise replicationFactor, and "
                "start the program with torchrun, or call Distributed.disable() to run alone"
            )
        self._is_configured = True
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> "DistributedOptions":
        rank, count = os.environ.get(var_process_id, 0), os.environ.get(var_num_processes, 1)
        return self.configureProcessId(int(rank), int(count))

    def check_launcher(self) -> None:
        """PopTorch follows ``mpirun`` by default. Ranks that torch has joined do work together."""
        if not self._is_configured and count_ranks() == 1:
            DistributedOptions().setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")


class Block(contextlib.nullcontext[None]):
    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()

    @staticmethod
    def useAutoId() -> None:
        pass

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        pass


def BeginBlock(layer_to_call: _T, user_id: str | None = None, ipu_id: int | None = None) -> _T:
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[_T], _T]:
    return lambda function: function


def removeBlocks(module: torch.nn.Module) -> None:
    pass


def recomputationCheckpoint(*tensors: Any) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    return tensor


def set_overlap_for_input(input_tensors: _T, mode: OverlapMode) -> _T:
    return input_tensors


def set_overlap_for_output(output_tensors: _T, mode: OverlapMode) -> _T:
    return output_tensors


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    return lhs @ rhs


def setLogLevel(level: str | int) -> None:
    pass


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False
