import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import batch, dense, mlp
from support.same import assert_same, cloned_state

RECIPE = mixprec.DelayedScaling(amax_history_len=2)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def training_trace(model, function, region):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = []
    for rows in (6, 9, 4):
        optimizer.zero_grad()
        with region:
            y = function(batch(rows, rows) * rows)
        y.float().square().sum().backward()
        optimizer.step()
        seen.append([y, cloned_state(model)])
    return seen


@pytest.mark.parametrize(
    ("precision", "recipe", "region"),
    [
        ("bf16", None, contextlib.nullcontext()),
        ("fp8", RECIPE, contextlib.nullcontext()),
        ("fp8", None, mixprec.autocast("bf16")),
        ("bf16", None, mixprec.autocast("fp8", recipe=RECIPE)),
    ],
)
def test_compiles_as_one_graph(precision, recipe, region):
    eager, model = (mixprec.convert(mlp(), precision, recipe) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        training_trace(model, compiled, region), training_trace(eager, eager, region)
    )


def test_compiled_model_follows_a_change_of_region_or_precision():
    model = mixprec.convert(mlp(), "fp16")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for region in (
        contextlib.nullcontext(),
        mixprec.autocast("fp8"),
        mixprec.autocast("fp8", False),
    ):
        with region:
            assert_same(compiled(batch()), model(batch()))
    mixprec.convert(model, "bf16")
    assert_same(compiled(batch()), model(batch()))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_region_inside_compiled_code(precision):
    model = mixprec.convert(mlp(), "fp16")

    decorated = mixprec.autocast(precision)(lambda x: model(x))

    def function(x):
        with mixprec.autocast(precision):
            inside = model(x)
        return inside, model(x), decorated(x)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(compiled(batch()), function(batch()))


def test_checkpoint_inside_compiled_code():
    eager, model = (mixprec.convert(mlp(), "bf16") for _ in range(2))
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    for function in (eager, compiled):
        with mixprec.autocast("fp8"):
            y = function(batch())
        y.sum().backward()
    assert_same(model[0].weight.grad, eager[0].weight.grad)


def test_fx_keeps_layers_as_leaves():
    model = mixprec.convert(mlp(), "fp8")
    assert_same(torch.fx.symbolic_trace(model)(batch()), model(batch()))
    with pytest.raises(RuntimeError, match="lone mixprec layer"):
        torch.fx.symbolic_trace(model[0])


@pytest.mark.parametrize("recipe", [None, RECIPE])
def test_export(recipe):
    model = mixprec.convert(mlp(), "fp8", recipe)
    exported = torch.export.export(model, (batch(),)).module()
    assert_same(exported(batch(2)), model(batch(2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_traces_but_does_not_script():
    model = mixprec.convert(mlp(), "fp8")
    traced = torch.jit.trace(model, batch())
    outputs = [function(batch(2)) for function in (traced, model)]
    assert_same(*outputs)
    assert_same(*(torch.autograd.grad(y.sum(), model[0].weight) for y in outputs))
    with pytest.raises(RuntimeError, match="cannot compile mixprec layers"):
        torch.jit.script(model)


def test_functional_gradient():
    layer = mixprec.convert(dense(), "bf16")

    def loss(parameters):
        return torch.func.functional_call(layer, parameters, batch()).square().sum()

    parameters = dict(layer.named_parameters())
    loss(parameters).backward()
    gradients = torch.func.grad(loss)(parameters)
    assert_same(gradients["weight"], layer.weight.grad)
    # Stock sums this one, in another order.
    torch.testing.assert_close(gradients["bias"], layer.bias.grad)
