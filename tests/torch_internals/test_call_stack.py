"""``sys._getframe`` finds the running model, however it was called."""

import pytest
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


def test_it_raises_if_torch_calls_forward_another_way(monkeypatch):
    monkeypatch.setattr(nn.Module, "_call_impl", lambda module: module.forward())
    call_stack._check.cache_clear()
    with pytest.raises(RuntimeError, match="cannot support IPEX's int8 scales"):
        outermost_forward_pass()
