"""A DistributedDataParallel that master_weights was not given goes on averaging, or raises."""

import copy
import gc

import pytest
import torch
from torch import nn, optim
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel

import mixprec
from support.one_rank import halving, one_rank

X = torch.ones(1, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def group():
    before = len(_global_forward_pre_hooks)
    with one_rank():
        yield
    assert len(_global_forward_pre_hooks) == before


def narrow(model, **options):
    return mixprec.master_weights(model, optim.SGD(model.parameters()), **options)[1]


def gradients(model, call, x=X):
    seen = []
    for _ in range(3):  # The buckets are rebuilt after the first pass.
        model.zero_grad()
        call(x).backward()
        seen.append(model.weight.grad.item())
    return seen


@pytest.mark.parametrize("passes_before", [False, True])
@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.parametrize(
    "option", ["init_sync", "static_graph", "find_unused_parameters", "gradient_as_bucket_view"]
)
def test_the_next_call_averages(option, method, passes_before):
    model = nn.Linear(1, 1)
    wrapper = halving(model, **{option: True})
    if passes_before:
        wrapper(X.float()).backward()
    narrow(model)
    assert gradients(model, getattr(wrapper, method)) == [0.5] * 3
    assert not _global_forward_pre_hooks


@pytest.mark.parametrize("what", ["wrapper", "model", "model in place"])
@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
def test_compiled(what, method):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    torch.compiler.reset()
    model = Model(1, 1)
    if what == "model in place":
        model.compile(backend="eager", fullgraph=True)
    inner = torch.compile(model, backend="eager", fullgraph=True) if what == "model" else model
    wrapper = halving(inner)
    narrow(model)
    outer = torch.compile(wrapper, backend="eager") if what == "wrapper" else wrapper
    assert gradients(model, getattr(outer, method)) == [0.5] * 3


def test_other_calls_and_steps_may_come_first():
    model = nn.Linear(1, 1)
    wrapper = halving(model)
    optimizer = narrow(model)
    assert gradients(model, model) == [1] * 3
    optimizer.step()
    with torch.inference_mode():
        wrapper(X)
    assert gradients(model, wrapper) == [0.5] * 3


def test_every_wrapper_of_a_part_is_found_even_if_the_collector_is_frozen():
    model = nn.Linear(1, 1)
    wrappers = [halving(nn.Sequential(model)), halving(model)]
    gc.freeze()
    try:
        with torch.inference_mode():
            narrow(model)
    finally:
        gc.unfreeze()
    for wrapper in wrappers:
        assert gradients(model, wrapper) == [0.5] * 3


def test_a_copied_wrapper_is_found():
    wrapper = copy.deepcopy(DistributedDataParallel(nn.Linear(1, 1)))
    narrow(wrapper.module)
    old = id(wrapper.reducer)
    assert gradients(wrapper.module, wrapper) == [1] * 3
    assert id(wrapper.reducer) != old


def test_no_hook_is_left_if_the_wrapper_is_given_or_there_is_none():
    wrapper, model = halving(nn.Linear(1, 1)), nn.Linear(1, 1)
    narrow(wrapper)
    narrow(model)
    assert not _global_forward_pre_hooks


def test_an_old_graph_is_no_wrapper():
    model = nn.Linear(1, 1)
    loss = model(X.float())
    narrow(model)
    wrapper = halving(model)
    reducer = wrapper.reducer
    assert gradients(model, wrapper) == [0.5] * 3
    assert wrapper.reducer is reducer
    del loss
    assert not _global_forward_pre_hooks


@pytest.mark.parametrize("cause", ["fp32_gradients", "hooks of its own"])
def test_a_wrapper_that_cannot_follow_raises_at_every_call(cause):
    model = nn.Linear(1, 1)
    delayed = {
        "delay_all_reduce_named_params": [("bias", model.bias)],
        "param_to_hook_all_reduce": model.weight,
    }
    wrapper = DistributedDataParallel(model, **({} if cause == "fp32_gradients" else delayed))
    narrow(model, fp32_gradients=cause == "fp32_gradients")
    for _ in range(2):
        with pytest.raises(ValueError, match=cause):
            wrapper(X)
    del wrapper.reducer, wrapper.logger  # torch's own hook keeps a delaying wrapper alive.
