import contextlib

import pytest
import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from mixprec._torch.autograd import backward_code_patch, decorate_generator, in_backward


def test_in_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(in_backward()))
    x.sin().backward()
    assert (seen, in_backward()) == ([True], False)


@pytest.fixture
def events(monkeypatch):
    for patched in (BackwardCFunction, saved_tensors_hooks):
        monkeypatch.setattr(patched, "__init__", patched.__init__)  # To put it back.
    seen = []

    def wrap(function):
        seen.append("wrapped")
        return lambda *arguments: seen.append("called") or function(*arguments)

    backward_code_patch(wrap)()
    return seen


@pytest.mark.parametrize("method", ["backward", "vjp"])
def test_the_backward_of_each_call_of_a_custom_function_is_wrapped(events, method):
    methods = {"forward": lambda _, x: x * 2, method: lambda _, gradient: gradient * 2}
    double = type("Double", (torch.autograd.Function,), methods)
    x = torch.ones((), requires_grad=True)
    y = double.apply(double.apply(x))
    assert events == ["wrapped"] * 2
    y.backward()
    assert (events[2:], x.grad) == (["called"] * 2, 4)


def test_an_unpack_hook_is_wrapped(events):
    with saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        y = torch.ones((), requires_grad=True).sin()
    assert events == ["wrapped"]
    y.backward()
    assert events == ["wrapped", "called"]


def test_a_decorated_generator_is_in_the_context_only_while_it_runs():
    events = []

    @contextlib.contextmanager
    def context():
        events.append("enter")
        yield
        events.append("leave")

    def generate():
        yield "first"
        yield "second"

    steps = decorate_generator(context, generate)()
    events.append(next(steps))
    events.append(next(steps))
    assert events == ["enter", "leave", "first", "enter", "leave", "second"]
