import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import assert_same, batch, mlp
from mixprec._autocast import calls

FP8, BF16, OFF = mixprec.autocast("fp8"), mixprec.autocast("bf16"), mixprec.autocast(enabled=False)
NONE = contextlib.nullcontext()


def gradients(step, call):
    model, x = mlp(), batch().requires_grad_()
    step(model, x, call)
    return x.grad, [p.grad for p in model.parameters()]


def assert_changes_nothing(step, **options):
    recomputed = gradients(step, lambda function, x: checkpoint(function, x, **options))
    assert_same(recomputed, gradients(step, lambda function, x: function(x)))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("around_backward", [NONE, FP8])
@pytest.mark.parametrize(
    "outside, inside", [(FP8, NONE), (BF16, NONE), (NONE, FP8), (FP8, OFF), (BF16, FP8)]
)
def test_a_recompute_has_its_forwards_regions(outside, inside, around_backward, reentrant):
    def step(model, x, call):
        def block(x):
            with inside:
                hidden = model[:2](x)
            return model[2](hidden).softmax(1)

        with outside:
            loss = call(block, x).square().sum()
        loss.backward(retain_graph=True)
        with around_backward:
            loss.backward()

    assert_changes_nothing(step, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(reentrant):
    def step(model, x, call):
        def block(x):
            hidden = call(model[:2], x)
            with BF16:
                return call(model[2], hidden).tanh()

        with FP8:
            y = call(block, x)
        y.sum().backward()

    assert_changes_nothing(step, use_reentrant=reentrant)


def plain_step(model, x, call):
    with FP8:
        y = call(model, x)
    y.square().sum().backward()


def test_context_fn_is_enough_by_itself(monkeypatch):
    monkeypatch.setattr(calls, "wrap_recomputes", lambda _: None)
    assert_changes_nothing(plain_step, use_reentrant=False, context_fn=mixprec.autocast.context_fn)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_module_inside_an_eager_checkpoint(reentrant):
    def step(model, x, call):
        plain_step(torch.compile(model, backend="aot_eager"), x, call)

    torch.compiler.reset()
    assert_changes_nothing(step, use_reentrant=reentrant)
