"""Calls that place work on IPUs change no result. Those that would are refused."""

import copy

import pytest
import torch
from torch import nn

from mixprec.compat import poptorch


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.second(self.first(x)) @ self.first.weight
        return poptorch.identity_loss(y + x, "mean")


class Placed(Plain):
    @poptorch.BlockFunction("head", ipu_id=1)
    def head(self, y):
        mode = poptorch.MatMulSerializationMode.OutputChannels
        return poptorch.serializedMatMul(self.second(y), self.first.weight, mode, 2)

    def forward(self, x):
        poptorch.Block.useAutoId()
        x = poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop)
        with poptorch.Block("body", ipu_id=0):
            y = poptorch.set_available_memory(self.first(x), 0.2)
            y, x = poptorch.recomputationCheckpoint(poptorch.recomputationCheckpoint(y), x)
        loss = poptorch.identity_loss(self.head(y) + x, "mean")
        return poptorch.set_overlap_for_output(loss, poptorch.OverlapMode.NoOverlap)


def placed_options():
    options = poptorch.Options().useIpuModel(not poptorch.ipuHardwareIsAvailable())
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    phased = poptorch.SerialPhasedExecution(poptorch.Phase(poptorch.Stage("body").ipu(0)))
    phased.phase(0).ipus(0)
    options.setExecutionStrategy(phased).setAvailableMemoryProportion({"IPU0": 0.2})
    settings = poptorch.TensorLocationSettings().useOnChipStorage(False).useIOTilesToLoad()
    options.TensorLocations.setOptimizerLocation(settings).numIOTiles(32)
    options._Popart.set("accumulateOuterFragmentSettings.schedule", 3).setPatterns({})
    options.Distributed.configureProcessId(0, 1).disable()
    return options.autoRoundNumIPUs(True).enableSyntheticData(False).enableExecutableCaching("x")


def test_a_pipelined_program_trains_as_a_plain_one():
    plain, placed, x = Plain(), Placed(), torch.randn(8, 4)
    placed.second = poptorch.BeginBlock(placed.second, "second", ipu_id=1)
    placed.load_state_dict(start := copy.deepcopy(plain.state_dict()))
    train = poptorch.trainingModel(placed, placed_options().deviceIterations(2))
    assert not train.isAttachedToDevice()
    expected = poptorch.trainingModel(plain, poptorch.Options().deviceIterations(2))
    for _ in range(2):
        assert train(x) == expected(x)
        train.detachFromDevice()
        train.attachToDevice()
    assert train.isAttachedToDevice()
    torch.testing.assert_close(placed.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert not torch.equal(placed.first.weight, start["first.weight"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda options: options.enableSyntheticData(True), "synthetic"),
        (lambda options: options._Popart.set("syntheticDataMode", 2), "syntheticDataMode"),
        (lambda options: options.Distributed.configureProcessId(0, 2), "torchrun"),
        (lambda options: options.Distributed.setEnvVarNames("HOSTS", "HOST"), "torchrun"),
    ],
)
def test_what_would_change_results_is_refused(call, message, monkeypatch):
    monkeypatch.setenv("HOSTS", "2")
    with pytest.raises(NotImplementedError, match=message):
        call(poptorch.Options())


@pytest.mark.parametrize(
    "build",
    [
        lambda options: poptorch.trainingModel(Plain(), options),
        lambda options: poptorch.inferenceModel(Plain(), options),
        lambda options: poptorch.DataLoader(options, range(4)),
    ],
)
def test_mpirun_is_refused_unless_it_is_disabled(build, monkeypatch):
    used, disabled = poptorch.Options(), poptorch.Options()
    build(used)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    disabled.Distributed.disable()
    build(disabled.clone())
    for options in (used, poptorch.Options()):
        with pytest.raises(NotImplementedError, match="torchrun"):
            build(options)


def test_mpirun_may_start_torchrun(monkeypatch):
    launch = {"OMPI_COMM_WORLD_SIZE": "2", "WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": ""}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    assert len(poptorch.DataLoader(poptorch.Options(), range(4))) == 4
