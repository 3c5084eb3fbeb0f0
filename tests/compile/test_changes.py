"""A compiled model follows changes to its modules."""

import collections
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import pytest
import torch
from torch import nn

import mixprec
from support.compiled import Wrapped


class Block(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.act, self.scale = nn.Linear(64, 64), nn.LeakyReLU(0.1), 2.0

    def forward(self, x):
        return self.act(self.layer(x)) * self.scale + self.shift + hasattr(self, "scale")


def double(module, inputs, output):
    return 2 * output


def replace_dict(block):
    block.act.__dict__ = vars(block.act) | {"negative_slope": 0.7}


CHANGES = {
    "a constant": lambda block: setattr(block, "scale", 3.0),
    "a child's constant": lambda block: setattr(block.act, "negative_slope", 0.5),
    "a class's default": lambda block: setattr(block, "shift", 1.0),
    "a child": lambda block: setattr(block, "act", nn.Tanh()),
    "the children": lambda block: setattr(block, "_modules", block._modules | {"act": nn.Tanh()}),
    "a hidden child": lambda block: vars(block).update(act=torch.sin),
    "a class": lambda block: setattr(block.act, "__class__", nn.Tanh),
    "a __dict__": replace_dict,
    "a forward": lambda block: setattr(block.layer, "forward", torch.sin),
    "a hook": lambda block: block.layer.register_forward_hook(double),
    "an early hook": lambda block: block.act.register_forward_pre_hook(lambda _, x: -x[0]),
    "the hooks": lambda block: setattr(
        block.act, "_forward_hooks", collections.OrderedDict({0: double})
    ),
    "the parameters": lambda block: setattr(
        block.layer, "_parameters", block.layer._parameters | {"bias": None}
    ),
}


def compiled():
    return mixprec.compile(mixprec.quantize(nn.Sequential(Block()).eval()))


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_is_seen(change):
    model, input = compiled(), torch.randn(3, 64)
    model(input)
    before = model(input)
    CHANGES[change](model[0])
    expected = model.forward.run_eagerly(input)
    assert not torch.allclose(expected, before)
    torch.testing.assert_close(model(input), expected)


def scaling(factor):
    def scaled(x, shift=0.0, *, gain=1.0):
        return gain * factor * x + shift

    return scaled


helper = scaling(2.0)
helper.__qualname__ = "helper"  # As a decorator would leave it.


class Calling(nn.Linear):
    offset = 0.0

    def forward(self, x):
        return torch.nn.functional.relu(helper(x)) + self.offset


PATCHES = {
    "a global": lambda patch: patch.setitem(globals(), "helper", torch.sin),
    "a library's function": lambda patch: patch.setattr(torch.nn.functional, "relu", torch.sin),
    "a forward": lambda patch: patch.setattr(Calling, "forward", lambda self, x: -x),
    "a class's constant": lambda patch: patch.setattr(Calling, "offset", 1.0),
    "a function's code": lambda patch: patch.setattr(
        helper, "__code__", (lambda factor: lambda x, shift=0, *, gain=1: -factor * x)(1).__code__
    ),
    "a closure": lambda patch: patch.setattr(helper.__closure__[0], "cell_contents", 3.0),
    "a default": lambda patch: patch.setattr(helper, "__defaults__", (1.0,)),
    "a keyword's default": lambda patch: patch.setitem(helper.__kwdefaults__, "gain", 3.0),
}


@pytest.mark.parametrize("patch", PATCHES)
@torch.no_grad()
def test_patched_code_is_seen(patch, monkeypatch):
    model, input = mixprec.compile(nn.Sequential(Calling(1, 1)).eval()), torch.randn(3, 64)
    before = model(input)
    PATCHES[patch](monkeypatch)
    expected = model.forward.run_eagerly(input)
    assert not torch.allclose(expected, before)
    torch.testing.assert_close(model(input), expected)
    monkeypatch.undo()
    torch.testing.assert_close(model(input), before)


class Proxy:
    __slots__ = ("target",)
    factor = 2.0

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "target"), name)


class Settings:
    _modules: ClassVar = {"first": torch.tanh}

    def __init__(self):
        self.function = torch.sin


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.proxy = Proxy()
        self.proxy.target = Settings()
        self.renew()

    def renew(self):
        self.settings, self.last = Settings(), lambda x: x + 1

    def forward(self, x):
        x = Settings._modules["first"](x) * type(self.proxy).factor
        return self.last(self.settings.function(x))


@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_plain_objects_are_left_to_dynamo(captures, monkeypatch):
    model, input = mixprec.compile(Configured().eval()), torch.randn(3, 64)
    for _ in range(3):
        model.renew()
        torch.testing.assert_close(model(input), model.forward.run_eagerly(input))
    assert len(captures) == 1
    monkeypatch.setattr(Settings, "function", property(lambda _: torch.cos), raising=False)
    torch.testing.assert_close(model(input), model.forward.run_eagerly(input))


@torch.no_grad()
def test_a_model_on_which_dynamos_own_guards_fail_still_runs():
    class Owned(nn.Module):
        def forward(self, x):
            return x * self.owner.scale

    model, owner = mixprec.compile(nn.Sequential(Owned()).eval()), nn.ReLU()
    vars(model[0])["owner"], owner.scale = weakref.proxy(owner), 2.0
    with pytest.warns(UserWarning, match="Guard failed"):
        assert model(torch.ones(1)) == 2
    owner.scale = 3.0
    assert model(torch.ones(1)) == 3


@torch.no_grad()
def test_a_model_that_keeps_changing_stops_capturing(captures):
    model, input = compiled(), torch.randn(3, 64)
    for scale in [2.0, 3.0] * 5:
        model[0].scale = scale
        torch.testing.assert_close(model(input), model.forward.run_eagerly(input))
    assert len(captures) == 5


@torch.no_grad()
def test_what_the_graph_does_not_read_may_change(captures):
    model, input = compiled(), torch.randn(3, 64)
    for step in range(3):
        model[0].step = step
        model.train().eval()(input)
    assert len(captures) == 1


@torch.no_grad()
def test_a_bias_that_is_replaced_as_it_is_looked_at_is_seen(monkeypatch):
    model, input = compiled(), torch.randn(3, 64)
    model(input)
    layer = model[0].layer
    watch = layer._mp_watch

    def replace_first(self, *arguments):
        layer.bias = nn.Parameter(torch.randn(64))
        watch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(type(layer), "_mp_watch", replace_first)
        model(input)
    torch.testing.assert_close(model(input), model.forward.run_eagerly(input))


def test_threads_that_waited_for_a_capture_see_what_its_call_changed():
    class Lazy(nn.Module):
        def forward(self, x):
            if not self.is_ready:
                self.total.mul_(2)
                self.is_ready = True
            return x * self.total

    model = mixprec.compile(Lazy().eval())
    model.is_ready, model.total = False, torch.ones(())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(model.forward), torch.ones(3, 4)))
    assert model.total == 2


@torch.no_grad()
def test_a_model_may_call_itself_while_dynamo_is_off():
    model = mixprec.compile(Wrapped(lambda x, n: model(x + 1, n - 1) if n else x).eval())
    with torch.compiler.set_stance("force_eager"):
        assert model(torch.zeros(1), 2) == 2
