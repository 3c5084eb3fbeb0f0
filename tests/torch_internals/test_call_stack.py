"""``sys._getframe`` finds the running model, however it was called."""

import weakref

import pytest
import torch
from torch import nn

from mixprec._torch import call_stack
from mixprec._torch.call_stack import ForwardPass, outermost_forward_pass


class Noting(nn.Module):
    def forward(self, seen):
        seen.append(outermost_forward_pass())
        if seen[0] == "stop":
            raise KeyboardInterrupt
        return seen


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_each_call_of_the_outermost_model_has_one_frame(method):
    model = nn.Sequential(Noting(), Noting())
    first, second, third, _ = getattr(model, method)([]) + getattr(model, method)([])
    assert isinstance(first, ForwardPass) and first.model is model
    assert first.frame is second.frame is not third.frame
    assert outermost_forward_pass() is None


def test_a_forward_that_is_no_python_method_is_found():
    model = nn.Module()
    model.forward = outermost_forward_pass
    assert model().model is model


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_call_that_raised_differs_from_one_that_returned(method, hooked):
    model, seen = Noting(), ["stop"]
    if hooked:
        model.register_forward_hook(lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(seen)
    assert seen[1].has_raised() and not getattr(model, method)([])[0].has_raised()


def test_it_keeps_no_tensor_of_an_inner_module_alive():
    class Inner(nn.Module):
        def forward(self, _):
            activation = torch.zeros(1)
            reference = weakref.ref(activation)
            outermost_forward_pass()
            del activation
            return reference()

    outermost_forward_pass()  # The first use checks itself, on all frames.
    assert nn.Sequential(Inner())(None) is None


@pytest.mark.parametrize(
    "change",
    [
        (nn.Module, "_call_impl", lambda module, *inputs: module.forward(*inputs)),
        (nn.Module, "__call__", lambda module, *inputs: module.forward(*inputs)),
        (ForwardPass, "has_raised", lambda _: True),
    ],
)
def test_it_raises_if_a_call_looks_different(monkeypatch, change):
    monkeypatch.setattr(*change)
    call_stack._check.cache_clear()
    with pytest.raises(RuntimeError, match="cannot support IPEX's int8 scales"):
        outermost_forward_pass()
