"""What mixprec relies on in DistributedDataParallel."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from mixprec._torch import ddp
from support.one_rank import halving, one_rank


@pytest.fixture(autouse=True)
def group():
    with one_rank():
        yield


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_new_reducer_keeps_the_hook_and_the_group(static_graph):
    model, group = nn.Linear(1, 1), torch.distributed.new_group()
    wrapper = halving(model, process_group=group, static_graph=static_graph)
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        ddp.replace_reducer(wrapper)
        for _ in range(3):
            model.zero_grad()
            wrapper(torch.ones(1, dtype=dtype)).backward()
            assert model.weight.grad == 0.5
    assert wrapper.process_group is group
    assert len(ddp.communication_hooks(wrapper)) == 1


def test_a_reducer_that_stays_is_an_error(monkeypatch):
    monkeypatch.setattr(DistributedDataParallel, "__setstate__", nn.Module.__setstate__)
    with pytest.raises(RuntimeError, match="builds no reducer"):
        ddp.replace_reducer(halving(nn.Linear(1, 1)))


def test_only_a_wrapper_keeps_a_gradient_accumulator_alive():
    def is_kept(parameter):
        get_gradient_edge(parameter).node.metadata["mark"] = True
        return "mark" in get_gradient_edge(parameter).node.metadata

    assert not is_kept(nn.Linear(1, 1).weight)
    wrapper = halving(nn.Linear(1, 1))
    assert is_kept(wrapper.module.weight)


def test_a_pre_hook_sees_each_call_of_a_wrapper_and_no_other():
    wrapper, seen = halving(nn.Linear(1, 1)), []
    forward = wrapper.forward
    with ddp.register_pre_hook(seen.append):
        for call in (wrapper, forward, wrapper.module):
            call(torch.ones(1)).backward()
    wrapper(torch.ones(1))
    assert seen == [wrapper, wrapper]


def test_a_missing_pre_forward_is_an_error(monkeypatch):
    monkeypatch.delattr(DistributedDataParallel, "_pre_forward")
    monkeypatch.setattr(ddp, "_wrap_pre_forward", ddp._wrap_pre_forward.__wrapped__)
    with pytest.raises(RuntimeError, match="no _pre_forward"):
        ddp.register_pre_hook(print)


def test_the_reduced_parameters_are_those_that_were_trained_at_first():
    model = nn.Linear(1, 1)
    model.bias.requires_grad = False
    wrapper = halving(model)
    model.weight.requires_grad, model.bias.requires_grad = False, True
    assert list(map(id, ddp.reduced_parameters(wrapper))) == [id(model.weight)]


def test_delayed_gradients_are_reduced_outside_buckets():
    model = nn.Linear(1, 1)
    assert not ddp.reduces_outside_buckets(DistributedDataParallel(model))
    delayed = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("bias", model.bias)],
        param_to_hook_all_reduce=model.weight,
    )
    assert ddp.reduces_outside_buckets(delayed)
    assert ddp.delaying_wrappers(model) == [delayed]


def test_checking_shapes_is_a_collective():
    group = torch.distributed.group.WORLD
    before = group._get_sequence_number_for_group()
    ddp.check_same_shapes(group, [torch.ones(2)], None)
    assert group._get_sequence_number_for_group() > before
