import contextlib
import pkgutil
import runpy

import pytest
import torch
from functorch.compile import aot_function, nop
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from mixprec._torch import tracing


def answer_under(transform, probe):
    answers = []

    def function(x):
        answers.append(probe())
        return x.sum()

    transform(function)(torch.ones(2))
    return answers[0]


def traced(function):
    return lambda x: torch.jit.trace(function, x, check_trace=False)


def test_nothing_is_on_in_eager_mode():
    assert not (tracing.needs_dispatcher() or tracing.is_recorded() or tracing.in_forward_ad())
    assert not (tracing.in_func_transform() or tracing.is_jit_tracing())


@pytest.mark.parametrize(
    "context",
    [
        forward_ad.dual_level,
        torch.autograd.profiler.profile,
        lambda: FlopCounterMode(display=False),
    ],
)
def test_contexts_need_the_dispatcher(context):
    with context():
        assert tracing.needs_dispatcher()
        assert tracing.in_forward_ad() == (context is forward_ad.dual_level)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, traced])
def test_transforms_need_the_dispatcher(transform):
    assert answer_under(transform, tracing.needs_dispatcher)
    assert answer_under(transform, tracing.in_func_transform) == (transform is not traced)
    assert answer_under(transform, tracing.is_jit_tracing) == (transform is traced)
    # This one asks `_get_tracing_state`.
    assert answer_under(transform, tracing.is_recorded) == (transform is traced)


def test_aot_autograd_functionalizes_without_dynamo():
    assert answer_under(lambda function: aot_function(function, nop), tracing.is_functionalizing)
    with FlopCounterMode(display=False):
        assert not tracing.is_functionalizing()


def test_the_functional_mode_is_found_by_its_key():
    """By `_get_dispatch_mode` and `_TorchDispatchModeKey.FUNCTIONAL`."""

    def find():
        return tracing._find_dispatch_mode(tracing._FUNCTIONAL)

    mode = answer_under(lambda function: aot_function(function, nop), find)
    assert type(mode).__name__ == "FunctionalTensorMode"
    assert find() is None


@pytest.mark.parametrize("name", ["_get_dispatch_mode", "_TorchDispatchModeKey"])
def test_without_a_way_to_find_that_mode_it_is_assumed(monkeypatch, name):
    monkeypatch.delattr(torch._C, name)
    assert runpy.run_path(tracing.__file__)["is_functionalizing"]()


def test_a_tensor_made_outside_func_transforms_has_storage():
    def address(context):
        with context():
            return torch.ones(2).data_ptr()

    assert answer_under(torch.func.grad, lambda: address(tracing.outside_func_transforms))
    with pytest.raises(RuntimeError, match="storage"):
        answer_under(torch.func.grad, lambda: address(contextlib.nullcontext))


def test_the_tensors_of_compilers_are_subclasses():
    assert issubclass(tracing.FakeTensor, torch.Tensor)
    assert issubclass(tracing.FunctionalTensor, torch.Tensor)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch._C", "_are_functorch_transforms_active"),
        ("torch._C", "_len_torch_dispatch_stack"),
        ("torch.autograd.forward_ad", "_current_level"),
        ("torch.autograd.profiler", "_is_profiler_enabled"),
    ],
)
def test_a_missing_probe_sends_calls_through_the_dispatcher(monkeypatch, module, name):
    monkeypatch.delattr(pkgutil.resolve_name(module), name)
    assert runpy.run_path(tracing.__file__)["needs_dispatcher"]()
