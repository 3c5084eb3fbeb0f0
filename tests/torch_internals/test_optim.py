"""What mixprec relies on in torch.optim, and for the classes of its parameters."""

import warnings

import pytest
import torch
from torch.optim import SGD, Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from mixprec._torch import optim, parameters
from mixprec._torch.tensors import without_handlers


def weights():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    return [weight]


def test_hooks_run_once_around_a_step_that_has_them():
    class Own(SGD):
        step = optim.with_hooks(lambda self: None)

    calls = []
    for optimizer in (Own(weights()), SGD(weights())):
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        optimizer.step()
        optim.without_hooks(type(optimizer).step)(optimizer)
    assert calls == ["hook"] * 2


def test_a_step_that_torch_does_not_mark_is_an_error(monkeypatch):
    monkeypatch.setattr(Optimizer, "_patch_step_function", lambda self: None)
    with pytest.raises(RuntimeError, match="does not mark a step"):
        optim._check_markers.__wrapped__()


def test_the_scaler_unscales_for_an_optimizer_that_declines():
    optimizer, scaler, seen = SGD(held := weights(), fused=True), torch.amp.GradScaler("cpu", 4), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(held[0].grad.item()))
    optim.decline_unscaling(optimizer)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert seen == [0.25]


def test_a_scheduler_accepts_a_renewed_wrapper():
    class Own(SGD):
        def step(self):
            return "own"

    optimizer = SGD(weights())
    assert not optim.is_scheduler_wrapper(optimizer.step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optim.is_scheduler_wrapper(optimizer.step)
    optimizer.__class__ = Own
    optim.renew_scheduler_wrapper(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert optimizer.step() == "own"
        scheduler.step()


def test_foreach():
    counters = [torch.zeros(()), torch.ones(())]
    optim.add_to_each(counters, torch.ones(()), alpha=1)
    assert counters == [1, 2]
    assert optim.add_to_each.__name__ == f"{optim.FOREACH_PREFIX}add_"


def test_a_graph_input_is_a_parameter_only_under_a_mode_with_handlers_off():
    class Own(torch.Tensor, parameters.GraphInput):
        pass

    tensor = torch.zeros(1).as_subclass(Own)
    assert not without_handlers(isinstance, tensor, torch.nn.Parameter)
    assert not parameters.in_dispatch_mode()
    with TorchDispatchMode():
        assert parameters.in_dispatch_mode()
        assert not isinstance(tensor, torch.nn.Parameter)
        assert without_handlers(isinstance, tensor, torch.nn.Parameter)


def test_transforms_and_compilers_are_noticed():
    seen = []

    class Look(torch.nn.Module):
        def forward(self, x):
            seen.append((parameters.surely_in_func_transform(), parameters.is_compiling_builtin()))
            return x + 1

    Look()(torch.ones(1))
    torch.vmap(Look())(torch.ones(1))
    torch.export.export(Look(), (torch.ones(1),), strict=False)
    assert seen == [(False, False), (True, False), (False, True)]


def test_only_a_compilation_has_a_compile_context():
    seen = []

    def backend(graph, inputs):
        seen.append(bool(parameters.compile_context_builtin()))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [True]
    assert not parameters.compile_context_builtin()
