"""What works for Linear works for convolutions and attention."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from support.contract import relative_error
from support.same import assert_same, cloned_state

RECIPE = mixprec.DelayedScaling(amax_history_len=2)


class Attending(nn.Module):
    def __init__(self, cross):
        super().__init__()
        self.cross = cross
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True, kdim=3 if cross else None)

    def forward(self, x):
        return self.attention(x, x[..., :3] if self.cross else x, x, need_weights=False)[0]


KINDS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 5, 3, padding=1, padding_mode="reflect")),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose1d(4, 5, 3, stride=2)),
    "self-attention": lambda: Attending(cross=False),
    "cross-attention": lambda: Attending(cross=True),
}


@pytest.fixture(params=KINDS)
def stock(request):
    return KINDS[request.param]()


def converted(stock, precision="fp8", recipe=RECIPE):
    return mixprec.convert(copy.deepcopy(stock), precision, recipe if precision == "fp8" else None)


def batch(rows=3):
    return torch.randn(rows, 4, 6, generator=torch.Generator().manual_seed(rows))


def train(model, steps=(2, 3), function=None):
    function = model if function is None else function
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in steps:
        optimizer.zero_grad()
        function(batch(rows).requires_grad_()).float().square().sum().backward()
        optimizer.step()
    return cloned_state(model)


def test_revert_restores_stock(stock):
    model = converted(stock)
    assert 1e-3 < relative_error(model(batch()), stock(batch())) < 0.15
    mixprec.revert(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert_same(model.state_dict(), stock.state_dict())
    assert_same(model(batch()), stock(batch()))


def test_regions(stock):
    model = converted(stock, "fp16")
    with mixprec.autocast("fp8"):
        output = model(batch())
    assert_same(output, converted(stock, recipe=None)(batch()))
    with mixprec.autocast(enabled=False):
        assert_same(model(batch()), stock(batch()))
    with torch.autocast("cpu"):
        assert model(batch()).dtype == stock(batch()).dtype == torch.bfloat16


def test_16_bit_parameters(stock):
    model = converted(stock, "bf16").bfloat16()
    output = model(batch().bfloat16())
    output.sum().backward()
    assert {output.dtype, *(p.grad.dtype for p in model.parameters())} == {torch.bfloat16}
    assert relative_error(output, stock(batch())) < 2e-2


def test_calibration_runs_stock_maths_and_fills_every_history(stock):
    model = converted(stock)
    with torch.no_grad(), mixprec.autocast("fp8", recipe=RECIPE, calibrating=True):
        assert relative_error(model(batch()), stock(batch())) < 1e-6
    histories = [value for key, value in model.state_dict().items() if "amax" in key]
    assert histories
    assert all(history[:2, 1].all() and not history[:, 0].any() for history in histories)


def test_resuming_is_bit_identical(stock):
    straight, first, second = (converted(stock) for _ in range(3))
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(train(first, (2, 3)))))
    assert_same(train(second, (4, 5)), train(straight, (2, 3, 4, 5)))
    second.load_state_dict(stock.state_dict())
    assert_same(cloned_state(second), cloned_state(converted(stock)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent(stock, clone):
    model = converted(stock)
    before = train(model)
    after = train(clone(model))
    assert_same(cloned_state(model), before)
    assert_same(train(model), after)


def test_casts_and_reports_leave_the_histories_alone(stock):
    model = converted(stock)
    histories = {key: value for key, value in train(model).items() if "amax" in key}
    with mixprec.autocast("fp8", recipe=RECIPE, calibrating=True):
        mixprec.report(model, batch())
    state = model.bfloat16().state_dict()
    assert_same({key: state[key] for key in histories}, histories)


def test_empty_batch(stock):
    model = converted(stock)
    before = train(model)
    assert model(batch(0)).shape == (0, *stock(batch()).shape[1:])
    assert_same(train(model, [0]), before)


def test_infinity_stays_visible_and_spoils_no_scale(stock):
    model, bad = converted(stock), batch()
    bad[0, 0, 0] = torch.inf
    assert_same(model(bad).isfinite(), stock(bad).isfinite())
    mixprec.update_scales(model)
    assert relative_error(model(batch()), stock(batch())) < 0.3


def test_frozen_layers_pass_gradients_on(stock):
    model = converted(stock, "bf16").requires_grad_(False)
    x = batch().requires_grad_()
    gradients = [torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, stock)]
    assert 0 < relative_error(*gradients) < 2e-2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(stock, reentrant):
    plain, model = converted(stock, "bf16"), converted(stock, "bf16")
    region = mixprec.autocast("fp8", recipe=RECIPE)
    checkpointed = region(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_same(
        train(model, function=checkpointed), train(plain, function=region(lambda x: plain(x)))
    )


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_compiles_as_one_graph(stock, precision):
    torch.compiler.reset()
    eager, model = converted(stock, precision), converted(stock, precision)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(train(model, function=compiled), train(eager))


def test_fx_and_export(stock):
    model = converted(stock, recipe=None)
    for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (batch(),)).module()):
        assert_same(traced(batch() * 2), model(batch() * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace(stock):
    model = converted(stock, recipe=None)
    assert_same(torch.jit.trace(model, batch())(batch(5)), model(batch(5)))


def test_meta_device(stock):
    assert converted(stock).to("meta")(batch().to("meta")).shape == stock(batch()).shape
