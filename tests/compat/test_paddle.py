import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close

import mixprec
from mixprec.compat import paddle
from mixprec.compat.paddle._operators import TORCH_NAMES
from optim.common import mlp, train
from support.process import ROOT, python_output
from support.same import assert_same, cloned_state

HALF, FULL = torch.float16, torch.float32


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [HALF, FULL, FULL, HALF]),
        ({"dtype": "BFloat16"}, [torch.bfloat16, FULL, FULL, HALF]),
        ({"enable": False}, [FULL, FULL, HALF, HALF]),
        ({"level": "o0", "custom_white_list": {"elementwise_add"}}, [FULL, FULL, HALF, HALF]),
        ({"level": "OD"}, [HALF, FULL, FULL, FULL]),
        ({"level": "O2"}, [HALF, FULL, HALF, HALF]),
        ({"level": "O2", "use_promote": False}, [HALF, HALF, HALF, HALF]),
        ({"custom_black_list": ["matmul_v2", "relu"]}, [FULL, FULL, FULL, FULL]),
        ({"custom_white_list": ("elementwise_add", "softmax")}, [HALF, HALF, HALF, HALF]),
    ],
)
def test_levels_and_lists(options, expected):
    x, half = torch.randn(4, 4), torch.randn(4, 4).half()
    with paddle.amp.auto_cast(**options):
        results = [F.linear(x, x), x + half, half.softmax(1), F.relu(half)]
    assert [result.dtype for result in results] == expected


def test_every_name_translates_to_known_operators():
    assert {"mm", "gt", "interpolate"} <= paddle.amp.auto_cast(True, None, list(TORCH_NAMES)).denied
    assert "mul" not in paddle.amp.auto_cast(custom_black_list=["mul"]).denied


def test_decorate_at_o1_changes_nothing():
    model = mlp()
    optimizer = optim.SGD(model.parameters())
    assert paddle.amp.decorate(model, optimizer) == (model, optimizer)
    assert_same(dict(model.named_parameters()), dict(mlp().named_parameters()))


def test_decorate_at_o2_takes_lists():
    models = [mlp(), mlp()]
    optimizers = [optim.Adam(model.parameters()) for model in models]
    options = {"master_grad": True, "excluded_layers": [models[1][3], nn.Conv2d]}
    assert paddle.amp.decorate(models, optimizers, "O2", **options) == (models, optimizers)
    assert [model[3].weight.dtype for model in models] == [HALF, FULL]
    assert_same(cloned_state(models[0]), cloned_state(mlp()))
    train(models[1], optimizers[1], range(1))
    assert (models[1][0].weight.dtype, models[1][0].weight.grad.dtype) == (HALF, FULL)
    assert not torch.equal(cloned_state(models[1])["0.weight"], mlp()[0].weight)


def test_decorate_without_masters_and_with_a_dtype_to_save_in():
    model = mlp()
    optimizer = optim.SGD(model.parameters())
    paddle.amp.decorate(model, optimizer, "O2", "bfloat16", False, "float64")
    assert type(optimizer) is optim.SGD
    assert_same(cloned_state(model)["0.weight"], mlp()[0].weight.bfloat16().double())


def test_the_scaler_has_paddles_state():
    recorded = json.loads((ROOT / "tests/data/paddle-3.3.1-gradscaler.json").read_text())
    case = recorded["cases"]["ratios_3_and_0.3"]
    scaler, weight = paddle.amp.GradScaler(**case["kwargs"]), nn.Parameter(torch.ones(1))

    def state(scaler):
        return scaler.state_dict() | {"scale": scaler.state_dict()["scale"].tolist()}

    assert state(scaler) == case["initial_state"]
    for step in case["steps"]:
        weight.grad = None
        scaled = scaler.scale(weight * (0.5 if step["grad"] == "finite" else float(step["grad"])))
        scaled.backward()
        _, [(parameter, gradient)] = scaler.minimize(optim.SGD([weight]), scaled)
        assert parameter is weight and gradient is weight.grad
    assert state(scaler) == case["final_state"]
    assert scaler.get_init_loss_scaling() == case["get_init_loss_scaling"]

    fresh = paddle.amp.GradScaler()
    fresh.load_state_dict(case["final_state"])
    assert state(fresh) == case["final_state"]
    scaler.set_init_loss_scaling(8)
    scaler.set_incr_every_n_steps(7)
    assert state(scaler) == case["final_state"] | {"scale": [8], "incr_every_n_steps": 7}
    disabled = paddle.amp.GradScaler(enable=False)
    assert (disabled.is_enable(), disabled.state_dict()) == (False, {})


def test_to_static_as_a_decorator():
    @paddle.jit.to_static(backend=None, full_graph=True)
    def is_compiled(x):
        return x + torch.compiler.is_compiling()

    assert is_compiled(torch.zeros(1)) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Sequential(nn.Linear(4, 4))),
        lambda: mixprec.convert(nn.Sequential(nn.Linear(4, 4)), "bf16"),
        lambda: nn.Linear(4, 4),
        lambda: nn.TransformerEncoderLayer(4, 1, 4, 0.0),
    ],
)
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_captures_torchs_own_modules(make, full_graph):
    graphs, model, x = [], make(), torch.randn(2, 4)
    twin = copy.deepcopy(model)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    assert paddle.jit.to_static(model, backend=backend, full_graph=full_graph) is model
    for each in (model, twin):
        each(x)[0, 0].backward()
    assert len(graphs) == 1
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    copied = pickle.loads(pickle.dumps(model))
    nn.init.zeros_(next(model.parameters()))
    assert_close(copied(x), twin(x))


def test_to_static_takes_a_traced_graph():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    assert_close(paddle.jit.to_static(torch.fx.symbolic_trace(model))(x), model(x))


def test_to_static_takes_more_modules_than_dynamo_keeps_graphs_for_one_function():
    with torch._dynamo.config.patch(recompile_limit=1):
        for count in (1, 2, 3):
            model = nn.Sequential(*(nn.Softplus() for _ in range(count)))
            expected = model(torch.ones(1))
            paddle.jit.to_static(model, backend="eager", full_graph=True)
            assert model(torch.ones(1)) == expected


def test_save_dtype_covers_layers_alone_and_spares_8_bit_codes():
    model = mixprec.quantize(mlp(), "fp8", include="3")
    for dtype in ("float16", "float64"):
        paddle.amp.decorate(model, optim.SGD(model[0].parameters()), "O2", save_dtype=dtype)
    assert_same(model[0].state_dict()["weight"], mlp()[0].weight.detach().double())
    assert model.state_dict()["3.weight"].dtype == torch.float8_e4m3fn


def test_master_grad_without_master_weights_warns():
    with pytest.warns(UserWarning, match="master_grad"):
        model = paddle.amp.decorate(mlp(), level="O2", master_grad=True)
    assert model[0].weight.dtype == torch.float16


def test_set_device():
    automatic = paddle.get_device()
    try:
        paddle.set_device("portable:0")
        assert paddle.get_device() == "portable"
    finally:
        paddle.set_device("cpu")
    assert paddle.get_device() == automatic == mixprec.backends()[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: paddle.amp.auto_cast(level="O3"), ValueError, "level"),
        (lambda: paddle.amp.auto_cast(dtype="float32"), ValueError, "dtype"),
        (lambda: paddle.amp.auto_cast(True, ["exp"], ["exp"]), ValueError, "both name"),
        (lambda: paddle.amp.auto_cast(True, ["matmul_v3"]), ValueError, "did you mean"),
        (lambda: paddle.amp.auto_cast(True, "exp"), TypeError, "custom_white_list"),
        (lambda: paddle.amp.decorate(mlp(), level="O0"), ValueError, "level"),
        (lambda: paddle.amp.decorate(mlp(), "sgd", "O2"), TypeError, "optimizer"),
        (lambda: paddle.amp.GradScaler().set_incr_ratio(0.5), ValueError, "above 1"),
        (lambda: paddle.jit.to_static(mlp(), build_strategy={}), TypeError, "build_strategy"),
        (lambda: paddle.set_device("gpu"), ValueError, "portable"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_the_adapters_patches_nothing():
    program = """
import torch
spaces = [torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.jit, torch.optim.Adam]
before = [dict(vars(space)) for space in spaces]
import mixprec.compat.ipex, mixprec.compat.paddle
print([k for space, old in zip(spaces, before) for k in old if vars(space)[k] is not old[k]])
print("ipex" in torch.compiler.list_backends())  # This is what imports Dynamo.
"""
    assert python_output("-c", program).split() == ["[]", "True"]
