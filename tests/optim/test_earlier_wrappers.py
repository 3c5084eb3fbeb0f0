"""A DistributedDataParallel that master_weights was not given goes on averaging, or raises."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

import mixprec
from mixprec._torch.ddp import _pre_hooks
from support.one_rank import halve, halving, one_rank

X = torch.ones(1, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def group():
    before = len(_pre_hooks)
    with one_rank():
        yield
    assert len(_pre_hooks) == before


@contextlib.contextmanager
def python_reducer():
    """Undoes what such a wrapper's constructor changes for the whole process."""
    rules = torch._dynamo.trace_rules
    with (
        mock.patch.object(rules, "LEGACY_MOD_INLINELIST", set(rules.LEGACY_MOD_INLINELIST)),
        torch._inductor.config.patch(_fuse_ddp_communication=False, _fuse_ddp_bucket_size=25),
        torch._dynamo.config.patch(optimize_ddp="python_reducer"),
    ):
        yield
    rules.get_legacy_mod_inlinelist.cache_clear()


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
    assert not _pre_hooks


@pytest.mark.parametrize("what", ["wrapper", "model", "model in place"])
@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.filterwarnings("error:.*global hooks")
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
    assert not _pre_hooks


@pytest.mark.filterwarnings("error:.*global hooks")
def test_an_old_graph_puts_no_hook_on_other_modules():
    model = nn.Linear(1, 1)
    loss = model(X.float())
    narrow(model)
    assert not nn.modules.module._global_forward_pre_hooks
    assert torch.compile(model, backend="eager")(X) == model(X)
    del loss


@pytest.mark.parametrize("frozen", ["narrowed", "not narrowed", "both"])
def test_what_is_frozen_for_the_next_call_is_averaged_later(frozen):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    wrapper = halving(model)
    narrow(model[0])
    part = {"narrowed": model[0], "not narrowed": model[1], "both": model}[frozen]
    part.requires_grad_(False)
    with torch.autocast("cpu"), torch.no_grad():
        wrapper(X)
    assert not any(p.requires_grad for p in part.parameters())
    part.requires_grad_(True)
    with torch.autocast("cpu"):
        whole = torch.autograd.grad(model(X), list(model.parameters()))
        wrapper(X).backward()
    assert [2 * p.grad for p in model.parameters()] == list(whole)


def test_replicate_averages():
    model = replicate(nn.Linear(1, 1))
    model(X.float()).backward()
    wrapper = replicate.state(model)._ddp
    wrapper.register_comm_hook(None, halve)
    narrow(model)
    assert gradients(model, model) == [0.5] * 3


@pytest.mark.parametrize("has_reducer", [False, True])
def test_a_wrapper_that_delays_gradients_is_refused_before_any_change(has_reducer):
    model = nn.Linear(1, 1)
    model.bias.requires_grad = has_reducer
    DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("weight", model.weight)],
        param_to_hook_all_reduce=model.weight,
    )
    with pytest.raises(ValueError, match=r"hooks of its own.*wrapping the model$"):
        narrow(model)
    assert model.weight.dtype == torch.float32


def test_a_later_wrapper_compiles_to_one_graph():
    torch.compiler.reset()
    model = nn.Linear(1, 1)
    narrow(model)
    with python_reducer():
        wrapper = DistributedDataParallel(model)
        assert torch.compile(wrapper, backend="eager", fullgraph=True)(X) == model(X)


def test_an_old_graph_is_no_wrapper():
    model = nn.Linear(1, 1)
    loss = model(X.float())
    narrow(model)
    wrapper = halving(model)
    reducer = wrapper.reducer
    assert gradients(model, wrapper) == [0.5] * 3
    assert wrapper.reducer is reducer
    del loss
    assert not _pre_hooks


@pytest.mark.parametrize("cause", ["fp32_gradients", "hooks of its own"])
def test_a_wrapper_that_cannot_follow_raises_at_every_call(cause):
    model = nn.Linear(1, 1)
    with contextlib.nullcontext() if cause == "fp32_gradients" else python_reducer():
        wrapper = DistributedDataParallel(model)
    before = copy.deepcopy(model.state_dict())
    narrow(model, fp32_gradients=cause == "fp32_gradients")
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{cause}.*to go on, load"):
            wrapper(X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    del wrapper.reducer, wrapper.logger  # The wrapper's own hooks keep it alive.
