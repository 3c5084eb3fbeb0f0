"""Dynamo never sees a quantized layer's weight, and yet each call uses the one that it has."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import mixprec
from support.compiled import Wrapped, run_fused

pytestmark = pytest.mark.filterwarnings("ignore:values that are written")
X = torch.linspace(-1, 2, 5 * 64).view(5, 64)


def layer(outputs=64, *options):
    return mixprec.quantize(nn.Linear(64, outputs), *options)


def assert_is_eager(model, x=X):
    result, fused, _ = run_fused(model, x)
    with torch.no_grad():
        torch.testing.assert_close(result, model.forward.run_eagerly(x))
    assert fused


def test_new_weights_of_the_same_form_need_no_capture(captures):
    model = mixprec.compile(nn.Sequential(layer(), layer()).eval())
    assert_is_eager(model)
    assert sum("leaf_codes" in node.name for node in captures[0].nodes) == 2
    old = weakref.ref(model[0].weight.held)
    for edit in (
        lambda: model[0].load_state_dict(layer().state_dict(), assign=True),
        lambda: setattr(model[1].weight, "data", torch.randn(64, 64)),
        lambda: setattr(model[1], "weight", model[0].weight),
        lambda: model[0]._parameters.update(weight=layer().weight),
        lambda: setattr(model[1], "bias", nn.Parameter(torch.ones(64))),
    ):
        edit()
        assert_is_eager(model)
    gc.collect()
    assert len(captures) == 1 and old() is None


@pytest.mark.filterwarnings("ignore:a quantized layer multiplies as a stock one")
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model[0].weight, "data", torch.randn(48, 64)),
        lambda model: model[0].load_state_dict(without_bias(layer(64, "int8", None)).state_dict()),
        lambda model: model[0]._parameters.update(weight=nn.Parameter(torch.randn(64, 64))),
        lambda model: model.__setitem__(0, layer(7, "fp8")),
        lambda model: mixprec.revert(model[0]),
        lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(64))),
    ],
    ids=["rows", "scheme", "floats", "module", "revert", "bias"],
)
def test_another_form_is_captured_anew(edit):
    model = mixprec.compile(nn.Sequential(without_bias(layer())).eval())
    assert_is_eager(model)
    edit(model)
    assert_is_eager(model)


def test_a_bias_may_be_broadcast():
    model = mixprec.compile(layer().eval())
    assert_is_eager(model)
    model.bias.data = model.bias.data[:1].expand(64)
    assert_is_eager(model)


def test_a_layer_that_was_replaced_is_let_go():
    model = mixprec.compile(nn.Sequential(layer()).eval())
    assert_is_eager(model)
    old, model[0] = weakref.ref(model[0].weight.held), layer()
    gc.collect()
    assert_is_eager(model)
    gc.collect()
    assert old() is None


@torch.no_grad()
def test_equal_layers_still_share_a_graph_of_torchs():
    graphs = []
    call = torch.compile(lambda f, x: f(x), backend=lambda graph, _: graphs.append(graph) or graph)
    for each in layer(), layer():
        assert torch.equal(call(each, X), each(X))
    assert len(graphs) == 1


def test_a_bias_may_be_cast():
    model = mixprec.compile(layer().eval())
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert_is_eager(model.to(dtype))


def without_bias(module):
    module.bias = None
    return module


@pytest.mark.filterwarnings("ignore:a quantized layer", "ignore:the compiled")
@torch.no_grad()
def test_a_weight_that_is_swapped_during_the_call_is_seen():
    inner, other = layer(), torch.randn(64, 64)

    def function(x):
        return inner(x) + torch.func.functional_call(inner, {"weight": other}, (x,)) + inner(x)

    model = mixprec.compile(Wrapped(function, inner).eval())
    torch.testing.assert_close([model(X), model(X)], [function(X)] * 2, rtol=1e-4, atol=1e-4)


def test_a_layer_outside_the_model_is_traced():
    outside = layer()
    model = mixprec.compile(Wrapped(lambda x: outside(x)).eval())
    assert_is_eager(model)
    outside.weight.data = torch.randn(64, 64)
    assert_is_eager(model)


@torch.no_grad()
def test_a_leaf_runs_where_no_pass_looks():
    inner = layer()
    model = mixprec.compile(Wrapped(lambda x: inner(x).t_(), inner).eval())
    with pytest.warns(UserWarning, match="fuses nothing"):
        assert torch.equal(model(X), inner(X).t())


def test_an_input_still_gets_its_gradient():
    eager = layer().requires_grad_(False)
    model, x = mixprec.compile(copy.deepcopy(eager)), X.clone().requires_grad_()
    run_fused(model, X)
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, eager)))
