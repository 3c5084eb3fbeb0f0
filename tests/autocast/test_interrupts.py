"""An interrupt leaves a block wholly entered or wholly left.

It stays entered only if the interrupt comes before ``__exit__`` has begun, as with any block.
"""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import batch, dense
from mixprec._core.state import thread
from support.interrupts import interrupted

LAYER, CONVERTED = dense(), mixprec.convert(dense(), "fp16")


def state():
    torch.autocast_increment_nesting()
    with torch.no_grad():
        outputs = [layer(batch()).tolist() for layer in (LAYER, CONVERTED)]
    flags = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), thread.state.exact
    modes = torch._C._len_torch_function_stack()
    return outputs, flags, modes, torch.autocast_decrement_nesting()


BLOCKS = {
    "fp16": mixprec.autocast("fp16"),
    "fp8": mixprec.autocast("fp8"),
    "off": mixprec.autocast(enabled=False),
    "exact": mixprec.exact(),
}


@pytest.mark.parametrize("outer", [contextlib.nullcontext(), mixprec.autocast("bf16")])
@pytest.mark.parametrize("name", BLOCKS)
def test_entering_and_leaving(name, outer):
    def call(steps):
        with BLOCKS[name]:
            steps.append("inside")

    with outer:
        outside, still_open = state(), 0
        with BLOCKS[name]:
            inside = state()
        for steps in interrupted(list, call):
            if state() != outside:
                assert (steps, state()) == (["inside"], inside)
                still_open += 1
                BLOCKS[name].__exit__(None, None, None)
            assert state() == outside
    assert still_open <= 1


def test_a_decorated_function_always_leaves_its_region():
    outside = state()
    for _ in interrupted(batch, BLOCKS["fp16"](lambda x: LAYER(x).softmax(1))):
        assert state() == outside


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recompute_leaves_no_region_behind(reentrant):
    def forward():
        with BLOCKS["fp8"], BLOCKS["exact"]:
            return checkpoint(torch.sin, batch().requires_grad_(), use_reentrant=reentrant).sum()

    outside = state()
    for _ in interrupted(forward, torch.Tensor.backward):
        assert state() == outside
