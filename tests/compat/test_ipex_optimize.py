import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn, optim

import mixprec
from mixprec._ops import recording
from mixprec.compat import ipex
from optim.common import mlp, train
from support.contract import relative_error
from support.forwards import ODD_FORWARDS, Plain
from support.same import assert_same, cloned_state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("outputs", [1024, 256, 1, 7])
@pytest.mark.parametrize("inputs", [128, 479, 5])
def test_an_adagrad_step_of_a_linear_agrees_with_fp32(inputs, outputs, bias, dtype):
    for leading in ([128], [2, 64], [2, 2, 32]):
        stock = nn.Linear(inputs, outputs, bias)
        stock_optimizer = optim.Adagrad(stock.parameters(), lr=0.1)
        model, optimizer = ipex.optimize(stock, dtype=dtype, optimizer=stock_optimizer, level="O1")
        x = torch.randn(*leading, inputs, requires_grad=True)
        stock_x = x.detach().requires_grad_()
        with ipex.amp.autocast(enabled=True, configure=ipex.AmpConf(dtype)):
            y = model.forward(x)
            total = y.sum()
        stock_y = stock(stock_x)
        for loss, stepper in ((total, optimizer), (stock_y.sum(), stock_optimizer)):
            stepper.zero_grad()
            loss.backward()
            stepper.step()

        limit = 0 if dtype == torch.float32 else 0.01
        assert y.dtype == model.weight.dtype == dtype
        assert relative_error(y, stock_y) <= limit
        assert relative_error(x.grad, stock_x.grad) <= limit
        for name, parameter in stock.named_parameters():
            assert relative_error(model.get_parameter(name).grad, parameter.grad) <= limit
            # Adagrad's first step is the gradient's sign, which rounding may flip near zero.
            clear = parameter.grad.abs() > 10 * limit
            torch.testing.assert_close(cloned_state(model)[name][clear], parameter[clear])


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "fused"),
        ({"level": "O0"}, "general"),
        ({"fuse_update_step": False}, "general"),
        ({"level": "O0", "fuse_update_step": True}, "fused"),
    ],
)
@pytest.mark.parametrize("inplace", [True, False])
def test_levels_and_copies(options, path, inplace):
    given = mlp()
    given_optimizer = optim.SGD(given.parameters(), 0.1)
    model, optimizer = ipex.optimize(
        given, torch.bfloat16, given_optimizer, inplace=inplace, **options
    )
    assert (model is given) == (optimizer is given_optimizer) == inplace
    assert optimizer.update_paths()["0.weight"].startswith(path)
    with recording() as products:
        train(model, optimizer, range(1))
    assert products
    assert not torch.equal(cloned_state(model)["0.weight"], mlp()[0].weight)
    assert_same(cloned_state(given), cloned_state(model if inplace else mlp()))


def test_a_copy_of_lbfgs_trains_the_copy():
    given = mlp()
    model, optimizer = ipex.optimize(given, torch.bfloat16, optim.LBFGS(given.parameters(), 0.1))
    train(model, optimizer, range(1))
    assert not torch.equal(cloned_state(model)["0.weight"], given[0].weight)


class Network(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.twist = twist
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)

    def forward(self, x):
        if self.twist == "branches" and x.sum() > 1e9:
            return x
        self.last = y = self.conv(x)
        extra = {
            "reuses the output": lambda: y,
            "reuses the conv": lambda: self.conv(x),
            "reuses the norm": lambda: self.norm(x),
            "reads the weight": lambda: self.conv.weight.sum(),
        }
        return self.norm(y) + extra.get(self.twist, lambda: torch.ones(()))()


@pytest.mark.parametrize(
    ("twist", "options", "folds"),
    [
        (None, {}, True),
        (None, {"dtype": torch.bfloat16}, True),
        (None, {"level": "O0"}, False),
        (None, {"level": "O0", "dtype": torch.float16}, False),
        (None, {"conv_bn_folding": False}, False),
        ("reuses the output", {}, False),
        ("reuses the conv", {}, False),
        ("reuses the norm", {}, False),
        ("reads the weight", {}, False),
    ],
)
def test_folding_keeps_the_result(twist, options, folds):
    stock, x = Network(twist).eval(), torch.randn(2, 3, 8, 8)
    model = ipex.optimize(stock, **options)
    dtype = options.get("dtype", torch.float32)
    assert type(model) is Network
    assert vars(model).keys() == vars(stock).keys()
    assert isinstance(model.norm, nn.Identity) == folds
    assert model.conv.weight.dtype == dtype
    with ipex.amp.autocast(configure=ipex.AmpConf(dtype)):
        y = model(x)
    assert relative_error(y, stock(x)) < (1e-6 if dtype == torch.float32 else 0.01)


def test_what_cannot_be_folded_is_left():
    with pytest.warns(UserWarning, match="not folded"):
        assert isinstance(ipex.optimize(Network("branches").eval()).norm, nn.BatchNorm2d)
    training = Network()
    assert_same(cloned_state(ipex.optimize(training, torch.bfloat16)), cloned_state(training))


@pytest.mark.parametrize(
    ("options", "removed"),
    [({}, True), ({"level": "O0"}, False), ({"replace_dropout_with_identity": False}, False)],
)
def test_an_eval_models_dropout_is_gone_for_good(options, removed):
    model = ipex.optimize(nn.Sequential(nn.Sequential(nn.Dropout(0.9))).eval(), **options)
    assert model.train()(torch.ones(99)).eq(1).all() == removed and model[0][0].p == 0.9


def test_graph_mode_brings_its_own_autocast():
    stock, x = Network().eval(), torch.randn(2, 3, 8, 8)
    given = ipex.optimize(stock, torch.bfloat16, graph_mode=True)
    model = pickle.loads(pickle.dumps(given))
    nn.init.zeros_(given.conv.weight)
    assert relative_error(model(x), stock(x)) < 0.01 and model.last.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ODD_FORWARDS)
@torch.no_grad()
def test_graph_mode_binds_a_forward_as_python_does(kind):
    model, x = kind().eval(), torch.randn(4, 64)
    optimized = ipex.optimize(model, torch.bfloat16, graph_mode=True)
    for each in optimized, copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized)):
        assert relative_error(each(x), model(x)) < 0.02


@torch.no_grad()
def test_an_fx_model_in_graph_mode_can_be_pickled_and_compiled():
    stock, x = torch.fx.symbolic_trace(Plain().eval()), torch.randn(4, 64)
    model = ipex.optimize(stock, torch.bfloat16, graph_mode=True)
    assert relative_error(pickle.loads(pickle.dumps(model))(x), stock(x)) < 0.02
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0)


def test_graph_mode_keeps_the_signature_that_generate_reads():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, pad_token_id=0)
    stock = transformers.GPT2LMHeadModel(config).eval()
    model = ipex.fast_bert(stock, torch.bfloat16)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    ids = torch.tensor([[0, 0, 0, 5, 6], [3, 4, 5, 6, 7]])
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (
        each.generate(ids, attention_mask=(ids != 0).long(), **options).logits[0]
        for each in (model, stock)
    )
    assert relative_error(got, expected) < 0.02


def test_an_fp32_region_turns_an_outer_one_off():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    in_fp32 = ipex.amp.autocast(configure=ipex.conf.AmpConf(torch.float32))(layer.forward)
    expected = layer(x)
    with ipex.amp.autocast():
        assert_same(in_fp32(x), expected)
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ipex.optimize(mlp(), level="O2"), RuntimeError, "level"),
        (lambda: ipex.optimize(mlp(), torch.int8), ValueError, "dtype"),
        (lambda: ipex.optimize(mlp(), optimizer="sgd"), TypeError, "optimizer"),
        (lambda: ipex.AmpConf("bf16"), ValueError, "mixed_dtype"),
        (lambda: ipex.amp.autocast(configure=torch.bfloat16), TypeError, "configure"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, mixprec.GradScaler])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_fp16_loop_takes_either_scaler(scaler_class, set_to_none):
    given = nn.ParameterList([torch.zeros(3)])
    made = ipex.optimize(
        nn.ModuleList([given, nn.Linear(1, 1)]), torch.float16, optim.SGD(given, 1)
    )
    for model, optimizer in (copy.deepcopy(made), made):
        scaler = scaler_class("cpu")
        for slope in (2.0**-30, 4.0, 2.0**-30):  # Too small for fp16, and too large once scaled.
            optimizer.zero_grad(set_to_none)
            for _ in range(2):
                scaler.scale(model[0][0].float().sum() * slope).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15
        assert_same(cloned_state(model)["0.0"], torch.full((3,), -(2.0**-28)))
