"""What works on a stock model works on a converted one, in every precision and recipe."""

import copy
import math

import pytest
import torch
from torch import nn

import mixprec
from layers.common import batch, dense, precision_used
from support.contract import relative_error
from support.same import assert_same, cloned_state

# With bounds on one layer's relative error.
SETTINGS = {
    "bf16": ("bf16", None, 0.01),
    "fp16": ("fp16", None, 0.002),
    "fp8": ("fp8", None, 0.15),
    "delayed": ("fp8", mixprec.DelayedScaling(), 0.15),
    "blocks": ("fp8", mixprec.BlockScaling(), 0.15),
}


@pytest.fixture(params=SETTINGS)
def setting(request):
    return SETTINGS[request.param]


@pytest.fixture
def convert(setting):
    return lambda model: mixprec.convert(copy.deepcopy(model), *setting[:2])


@pytest.fixture
def tolerance(setting):
    return setting[2]


def passes(layer, x, gradient):
    x = x.detach().requires_grad_()
    output = layer(x)
    return [output, *torch.autograd.grad(output, [x, *layer.parameters()], gradient)]


@pytest.mark.parametrize("rows", [1, 7, 50])
def test_no_size_needs_padding(convert, tolerance, rows):
    stock, x, gradient = nn.Linear(33, 10), torch.randn(rows, 33), torch.randn(rows, 10)
    results = zip(passes(convert(stock), x, gradient), passes(stock, x, gradient), strict=True)
    for ours, expected in results:
        assert ours.shape == expected.shape and relative_error(ours, expected) < tolerance


def test_zero_rows_give_zero_gradients_and_move_no_scale(convert):
    stock = dense()
    layer, empty = convert(stock), (torch.empty(0, 12), torch.empty(0, 7))
    layer(batch()).sum().backward()
    mixprec.update_scales(layer)
    before = cloned_state(layer)
    assert_same(passes(layer, *empty), passes(stock, *empty))
    mixprec.update_scales(layer)
    assert_same(cloned_state(layer), before)


def test_strides_change_nothing(convert):
    layer, gradient = convert(dense()), torch.randn(7).expand(6, 7)
    for x in torch.randn(12, 6).t(), torch.randn(12, 25)[::2, 1::2], torch.randn(12).expand(6, 12):
        assert_same(passes(layer, x, gradient), passes(layer, x.contiguous(), gradient.clone()))


def with_one(value):
    x = batch()
    x[0, 0] = value
    return x


def after(layer, x):
    """The outputs for ``x``, and then for an ordinary batch one step later."""
    output = layer(x)
    output.sum().backward()
    mixprec.update_scales(layer)
    return output, layer(batch())


@pytest.mark.parametrize("kind", ["zeros", "subnormals", "outlier", "infinity"])
def test_an_extreme_batch_does_not_spoil_the_next(convert, tolerance, kind):
    x = {
        "zeros": batch() * 0,
        "subnormals": batch() * 1e-42,
        "outlier": with_one(1e3),
        "infinity": with_one(math.inf),
    }[kind]
    stock = dense()
    output, following = after(convert(stock), x)
    assert_same(output.isfinite(), stock(x).isfinite())
    assert relative_error(following, stock(batch())) < tolerance


@pytest.mark.parametrize("recipe", [mixprec.CurrentScaling(), mixprec.BlockScaling()])
def test_a_stateless_recipe_forgets_a_huge_value_at_once(recipe):
    layer = mixprec.convert(dense(), "fp8", recipe)
    expected = layer(batch())
    output, following = after(layer, with_one(1e37))
    assert output.isfinite().all()
    assert_same(following, expected)


def test_delayed_scaling_forgets_a_huge_value_with_its_history():
    layer = mixprec.convert(dense(), "fp8", mixprec.DelayedScaling(amax_history_len=2))
    expected = layer(batch())
    steps = [after(layer, x) for x in (with_one(1e37), batch(), batch())]
    assert all(output.isfinite().all() for step in steps for output in step)
    assert [following.equal(expected) for _, following in steps] == [False, False, True]


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(12, 7), nn.Linear(7, 3)

    def forward(self, x):
        return self.called(x.to(self.called.weight.dtype)) @ self.read.weight.t()


def test_a_parent_may_read_its_childrens_weights(convert, tolerance):
    stock, x = ReadsWeights(), batch().double()
    model = convert(stock)
    assert 0 < relative_error(model(x), stock(x)) < tolerance
    rows = mixprec.report(model, x)
    assert [row.precision == "stock" for row in rows] == [False, True]
    assert "never called" in rows["read"].skipped


def test_tied_weights_survive_a_step_and_a_reload(convert, tolerance, tmp_path):
    stock = nn.Sequential(nn.Embedding(9, 12), nn.Linear(12, 9, bias=False))
    stock[1].weight = stock[0].weight
    model, fresh, tokens = convert(stock), convert(stock), torch.arange(9)
    for each in (model, stock):
        each(tokens).square().mean().backward()
    assert relative_error(model[0].weight.grad, stock[0].weight.grad) < tolerance
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.save(model.state_dict(), tmp_path / "state")
    fresh.load_state_dict(torch.load(tmp_path / "state"))
    assert len(list(fresh.parameters())) == 1
    assert_same(fresh(tokens), model(tokens))


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (lambda: torch.autocast("cpu", enabled=False), "stock"),
        (lambda: mixprec.autocast(enabled=False), "stock"),
        (lambda: torch.autocast("cuda", enabled=False), "bf16"),
    ],
    ids=["cpu", "ours", "cuda"],
)
@pytest.mark.parametrize("region", ["ours", "torch's"])
def test_an_excluded_layer_stays_in_fp32_unless_only_cuda_is_turned_off(block, expected, region):
    model = mixprec.convert(nn.ModuleList([dense(), dense()]), "bf16", exclude="1")
    outer = mixprec.autocast("bf16") if region == "ours" else torch.autocast("cpu")
    with mixprec.accelerate(force=True), outer, block():
        output = model[1](batch())
    assert precision_used(model[1], batch(), output) == expected


def test_a_forked_child_runs_after_its_parent_used_threads(convert, set_threads, forked):
    set_threads(2)
    layer, x = convert(nn.Linear(256, 256)), torch.randn(256, 256)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(forked(layer, x), expected, rtol=1e-2, atol=1e-2)
