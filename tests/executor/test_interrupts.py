"""Whatever stops a call, each of its steps is taken whole or not at all."""

import copy
import signal

import pytest
import torch
from torch import nn

import mixprec
from mixprec.compat import poptorch
from support.interrupts import fingerprint, interrupted_per_line

X = torch.arange(32.0).view(8, 4).sin()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        noisy = x + self.total.add_(x.sum()) * torch.rand(())
        return nn.functional.mse_loss(self.layer(noisy.to(self.layer.weight.dtype)).float(), x)


def new_executor(kind, **options):
    torch.default_generator.manual_seed(0)
    model, scaler = Network(), None
    optimizer = None if kind == "inference" else torch.optim.Adam(model.parameters(), 0.1)
    if kind == "delayed":
        mixprec.convert(model, "fp8", mixprec.DelayedScaling(amax_history_len=2))
    elif kind == "masters":
        mixprec.master_weights(model, optimizer)
    elif kind == "scaled":
        scaler = mixprec.GradScaler(init_scale=4, growth_interval=2)
    else:
        options |= {"replicas": 2, "broadcast_buffers": False}
    return mixprec.Executor(model, optimizer, scaler=scaler, seed=0, **options), scaler


def state_of(executor, scaler=None):
    parts = executor, executor.model, executor.optimizer, scaler
    return fingerprint([part.state_dict() for part in parts if part is not None])


@pytest.mark.parametrize(
    ("kind", "iterations", "error", "within"),
    [
        ("replicas", 1, KeyboardInterrupt, ("",)),
        ("inference", 1, MemoryError, ("_tools/executor/executor", "_tools/executor/snapshot")),
        ("scaled", 2, MemoryError, ("_tools/executor/update", "_optim", "_core/commits")),
        ("masters", 1, KeyboardInterrupt, ("_optim", "_core/commits")),
        (
            "delayed",
            1,
            KeyboardInterrupt,
            ("_tools/executor/update", "nn/_scale_updates", "_ops/history"),
        ),
    ],
)
def test_a_call(kind, iterations, error, within):
    (executor, scaler), states, results = new_executor(kind), [], []
    for _ in range(5):
        states.append(state_of(executor, scaler))
        results.append(fingerprint(executor(X)))
    batch, generator = X.repeat(iterations, 1), torch.get_rng_state()

    def make():
        return new_executor(kind, iterations=iterations)

    for executor, scaler in interrupted_per_line(make, lambda x: x[0](batch), error, within):
        assert torch.get_rng_state().equal(generator)
        assert state_of(executor, scaler) == states[executor.step]
        assert fingerprint(executor(batch)) == results[executor.step - 1]
        assert state_of(executor, scaler) == states[executor.step]


def test_construction_and_loading():
    def build_and_load(subject):
        subject.append(mixprec.Executor(subject[0], torch.optim.SGD(subject[0].parameters())))
        subject[1].load_state_dict({"version": 1, "step": 3, "seed": 5})

    original = Network()
    for model, *built in interrupted_per_line(lambda: [copy.deepcopy(original)], build_and_load):
        assert fingerprint(model.state_dict()) == fingerprint(original.state_dict())
        assert all((x.step == 3) == (x.state_dict()["seed"] == 5) for x in built)


def test_ctrl_c_waits_for_the_end_of_torchs_own_update():
    class Pressing(torch.optim.SGD):
        def step(self):
            signal.raise_signal(signal.SIGINT)
            super().step()

    model = Network()
    twin = copy.deepcopy(model)
    executor = mixprec.Executor(model, Pressing(model.parameters()), iterations=2, seed=0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor(X)
    finally:
        signal.signal(signal.SIGINT, before)
    mixprec.Executor(twin, torch.optim.SGD(twin.parameters()), seed=0)(X[:4])
    assert executor.step == 1
    assert fingerprint(model.state_dict()) == fingerprint(twin.state_dict())


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_counts_if_a_hook_fails_after_the_update(fused):
    model = Network()
    executor = mixprec.Executor(model, torch.optim.Adam(model.parameters(), fused=fused))
    executor.optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        executor(X)
    assert executor.step == executor.optimizer.state[model.layer.weight]["step"] == 1
    assert model.total == X.sum()


def test_an_optimizer_that_cannot_allocate_its_state_starts_afresh(monkeypatch):
    (executor, _), (expected, _) = new_executor("replicas"), new_executor("replicas")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate"):
        patch.setattr(torch, "zeros_like", lambda *_, **__: torch.empty(2**60))
        executor(X)
    assert executor(X).equal(expected(X))
    assert state_of(executor) == state_of(expected)


def test_a_poptorch_call_leaves_the_models_mode_and_torchs_settings():
    def make():
        train = poptorch.trainingModel(Network())
        train.eval()
        return train

    within = "compat", "_core/commits"
    for train in interrupted_per_line(make, lambda train: train(X), within=within):
        assert not any(layer.training for layer in train.modules())
        assert not torch.overrides.has_torch_function([X])
