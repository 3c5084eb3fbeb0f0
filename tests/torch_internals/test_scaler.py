"""What mixprec reads and writes in a GradScaler means the same to torch's own methods."""

import pytest
import torch
from torch.amp.grad_scaler import GradScaler, OptState

from mixprec._torch.scaler import (
    StepRecord,
    disable_scaler,
    initial_scale,
    overflow_flags,
    reset_scale,
    scale_and_good_steps,
    step_records,
)


def after_backward(slope=1.0):
    scaler, weight = GradScaler("cpu", 4.0), torch.zeros(2, requires_grad=True)
    scaler.scale(weight.sum() * slope).backward()
    return scaler, torch.optim.SGD([weight], 1.0), weight


@pytest.mark.parametrize("slope", [1.0, torch.inf])
def test_a_record_follows_torchs_calls(slope):
    scaler, optimizer, _ = after_backward(slope)
    record = StepRecord(scaler, optimizer)
    assert (record.stage, overflow_flags(record.fields)) == (OptState.READY, [])
    scaler.step(optimizer)
    assert (record.stage, overflow_flags(record.fields)) == (OptState.STEPPED, [slope != 1])
    scaler.update()
    assert not step_records(scaler)
    record.restore()
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)
    record.forget()
    scaler.unscale_(optimizer)
    StepRecord(scaler, optimizer).prepare_stage(OptState.STEPPED)()
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("slope", "end", "scale"), [(1.0, -1, 4), (torch.inf, 0, 2)])
def test_torch_goes_on_from_our_unscale(slope, end, scale, sparse):
    scaler, optimizer, weight = after_backward(slope)
    if sparse:
        halves = (weight.grad / 2).repeat(2)
        weight.grad = torch.sparse_coo_tensor([[0, 1, 0, 1]], halves, check_invariants=True)
    for call in StepRecord(scaler, optimizer).prepare_unscale([weight.grad], torch.tensor(4.0)):
        call()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([end, end], scale)


def test_torch_checks_a_gradient_before_it_multiplies():
    gradient, found = torch.tensor([6e4], dtype=torch.float16), torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, torch.tensor(2.0))
    assert (gradient, found) == (torch.inf, 0)


def test_the_scale_and_the_count_are_the_scalers_own():
    with pytest.raises(AssertionError, match="caller"):
        scale_and_good_steps(GradScaler("cpu"), "caller")
    scaler = after_backward()[0]
    for tensor in scale_and_good_steps(scaler, "caller"):
        tensor.fill_(7)
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (7, 7)
    assert initial_scale(scaler) == 4


def test_a_scale_is_reset_before_and_after_its_first_use():
    for scaler in (GradScaler("cpu"), after_backward()[0]):
        reset_scale(scaler, 8.0)
        assert scaler.scale(torch.ones(())) == initial_scale(scaler) == 8


def test_a_disabled_scaler_keeps_its_settings():
    scaler = GradScaler("cpu", growth_factor=3.0)
    disable_scaler(scaler)
    assert (scaler.scale(torch.ones(())), scaler.get_growth_factor()) == (1, 3)
