import contextlib
import functools

import pytest
import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import batch, mlp
from mixprec._autocast import context, replay
from mixprec._core.state import thread
from mixprec._ops import recording
from mixprec._torch import autograd
from support.contract import is_block_integer
from support.same import assert_same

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


def test_context_fn():
    assert_changes_nothing(plain_step, use_reentrant=False, context_fn=mixprec.autocast.context_fn)
    with FP8:
        expected, (_, again) = mlp()(batch()), mixprec.autocast.context_fn()
    with again:
        assert_same(mlp()(batch()), expected)
    assert not torch.equal(mlp()(batch()), expected)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_module_inside_an_eager_checkpoint(reentrant, converted):
    def step(model, x, call):
        if converted:
            mixprec.convert(model, "fp16")
        plain_step(torch.compile(model, backend="aot_eager"), x, call)

    torch.compiler.reset()
    assert_changes_nothing(step, use_reentrant=reentrant)


@pytest.mark.parametrize("region", [FP8, BF16])
@pytest.mark.parametrize("reentrant", [True, False])
def test_other_saved_tensor_hooks_inside_a_checkpoint(reentrant, region):
    def step(model, x, call):
        def block(x):
            with torch.autograd.graph.save_on_cpu():
                hidden = model[:2](x)
            return model[2](hidden)

        mixprec.convert(model[2], "fp16")
        with region:
            y = call(block, x)
        y.square().sum().backward()

    assert_changes_nothing(step, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compiled_autograd(reentrant):
    def step(model, x, call):
        with FP8:
            loss = call(model, x).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend="eager")()

    torch.compiler.reset()
    recomputed = gradients(step, functools.partial(checkpoint, use_reentrant=reentrant))
    assert_same(recomputed, gradients(plain_step, lambda function, x: function(x)))


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.kept = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        block, x = ctx.kept
        with torch.enable_grad():
            block(x).backward(gradient)
        return None, x.grad


def checkpoint_by_hooks(block, x):
    count = iter(range(100))

    def unpack(index):
        saved = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            block(x)
        return saved[index].detach()

    with torch.autograd.graph.saved_tensors_hooks(lambda _: next(count), unpack):
        return block(x)


@pytest.mark.parametrize("call", [OwnCheckpoint.apply, checkpoint_by_hooks])
def test_checkpoints_of_other_libraries(call):
    assert_same(gradients(plain_step, call), gradients(plain_step, lambda block, x: block(x)))


def test_exact_around_backward_covers_the_gradients_of_a_checkpoint():
    layer, x = mixprec.nn.Linear(256, 256), batch(rows=256, features=256).requires_grad_()
    y = checkpoint(layer, x, use_reentrant=True)
    with mixprec.exact(), recording() as products:
        y.sum().backward()
    assert [is_block_integer(product) for product in products[1:]] == [False, False]


@pytest.mark.parametrize("broken", ["functions", "hooks"])
def test_a_torch_whose_checkpoints_lose_the_region_is_refused(monkeypatch, broken):
    gradients(plain_step, functools.partial(checkpoint, use_reentrant=False))
    if broken == "functions":
        monkeypatch.setattr(BackwardCFunction, "__init__", autograd._stock_node_init)
    else:
        hooks = torch.autograd.graph.saved_tensors_hooks
        monkeypatch.setattr(hooks, "__init__", autograd._stock_hooks_init)
    monkeypatch.setattr(context, "replay_in_backward", lambda: None)
    monkeypatch.setattr(replay, "_checkpoints_replay", replay._checkpoints_replay.__wrapped__)
    with pytest.raises(RuntimeError, match="activation checkpoints"), FP8:
        pass
    assert not torch.overrides.has_torch_function((batch(),))


def test_a_program_may_turn_checkpoints_off_by_replacing_them(monkeypatch):
    expected = gradients(plain_step, functools.partial(checkpoint, use_reentrant=False))
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda block, x, **_: block(x))
    monkeypatch.setattr(replay, "_checkpoints_replay", replay._checkpoints_replay.__wrapped__)
    assert_same(gradients(plain_step, torch.utils.checkpoint.checkpoint), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_exact_reaches_a_recompute_before_any_region_or_layer(monkeypatch, reentrant):
    hooks = torch.autograd.graph.saved_tensors_hooks
    monkeypatch.setattr(BackwardCFunction, "__init__", autograd._stock_node_init)
    monkeypatch.setattr(hooks, "__init__", autograd._stock_hooks_init)
    seen = []

    def block(x):
        seen.append(thread.state.exact)
        return x.sin()

    with mixprec.exact():
        y = checkpoint(block, batch().requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    assert seen == [True, True]
