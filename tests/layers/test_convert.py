import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import mixprec
from layers.common import PRECISIONS, Tagged, batch, dense, mlp, oracle, precision_used, train
from support.contract import relative_error
from support.same import assert_same, cloned_state


@pytest.mark.parametrize(
    ("precision", "name"),
    [
        *((p, p) for p in PRECISIONS),
        (torch.bfloat16, "bf16"),
        (torch.float16, "fp16"),
        (torch.float8_e4m3fn, "fp8"),
    ],
)
def test_lone_layer_converts_in_place_and_reverts(precision, name):
    layer = dense()
    attributes = set(vars(layer))
    assert mixprec.convert(layer, precision) is layer
    assert type(layer) is mixprec.nn.Linear
    assert f"precision={name}" in repr(layer)
    assert precision_used(layer, batch()) == name
    assert mixprec.revert(layer) is layer
    assert type(layer) is nn.Linear
    assert set(vars(layer)) == attributes


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(PRECISIONS),
    st.lists(st.integers(1, 7), max_size=3),
    st.integers(1, 40),
    st.integers(1, 20),
)
def test_any_shape_matches_the_rounded_product(precision, leading, inputs, outputs):
    torch.manual_seed(0)
    layer = mixprec.nn.Linear(inputs, outputs, precision=precision)
    x = torch.randn(*leading, inputs)
    y = layer(x)
    assert y.shape == (*leading, outputs)
    assert relative_error(y, oracle(layer, x, precision)) < 1e-3


def test_parameters_hooks_and_sharing_survive():
    layer = nn.Linear(12, 12)
    model = nn.Sequential(layer, layer)
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    before = [(name, id(p), p.shape, p.dtype) for name, p in model.named_parameters()]
    mixprec.convert(model, "fp8")(batch())
    assert [(name, id(p), p.shape, p.dtype) for name, p in model.named_parameters()] == before
    assert model[0] is model[1] is layer
    assert len(calls) == 2


def test_converting_again_changes_precision_and_drops_unused_history():
    layer = mixprec.convert(dense(), "fp8", mixprec.DelayedScaling())
    assert precision_used(mixprec.convert(layer, "fp16"), batch()) == "fp16"
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "int8", "recipe": mixprec.CurrentScaling()}, ValueError, "recipe|go only"),
        ({"precision": "fp4"}, ValueError, "precision"),
        ({"precision": torch.float32}, ValueError, "precision"),
        ({"precision": "bf16", "recipe": mixprec.CurrentScaling()}, ValueError, "recipe"),
        ({"precision": "fp8", "recipe": mixprec.DelayedScaling}, TypeError, "recipe"),
        (
            {"precision": torch.float8_e5m2, "recipe": mixprec.CurrentScaling()},
            ValueError,
            "contradicts",
        ),
        ({"include": ["0", "typo"]}, ValueError, "include pattern 'typo'"),
        ({"include": nn.Tanh}, ValueError, "include pattern"),
        ({"include": []}, ValueError, "include is empty"),
        ({"exclude": nn.Conv2d}, ValueError, "exclude pattern"),
        ({"exclude": lambda layer: False}, ValueError, "exclude pattern"),
        ({"exclude": 3}, TypeError, "exclude"),
        ({"exclude": nn.Tanh()}, TypeError, "exclude"),
        ({"include": lambda: True}, TypeError, "predicate"),
    ],
)
def test_bad_arguments_convert_nothing(arguments, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        mixprec.convert(model, **arguments)
    assert type(model[0]) is type(model[2]) is nn.Linear


@pytest.mark.parametrize(
    "function", [mixprec.convert, mixprec.revert, mixprec.report, mixprec.update_scales]
)
def test_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model must be"):
        function({})


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"exclude": "1.1.0"}, {"0", "1.0", "1.1.1"}),
        ({"exclude": "1.1"}, {"0", "1.0"}),
        ({"include": "*.0"}, {"1.0", "1.1.0"}),
        ({"include": ["0", Tagged]}, {"0", "1.1.1"}),
        ({"include": "1", "exclude": Tagged}, {"1.0", "1.1.0"}),
        ({"include": lambda layer: layer.in_features > 3}, {"1.1.0", "1.1.1"}),
        ({"include": lambda name, layer: name != "0"}, {"1.0", "1.1.0", "1.1.1"}),
    ],
)
def test_filters_use_full_names(filters, expected):
    inner = nn.Sequential(nn.Linear(4, 5), Tagged(5, 6))
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), inner))
    mixprec.convert(model, "bf16", **filters)
    assert {n for n, m in model.named_modules() if isinstance(m, mixprec.nn.Linear)} == expected


def test_shared_layer_is_excluded_under_its_second_name():
    shared = dense()
    mixprec.convert(nn.Sequential(dense(), shared, shared), "bf16", exclude="2")
    assert type(shared) is nn.Linear


def test_overridden_forward_and_float64_are_skipped():
    class Pair(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias), x

    patched = dense()
    patched.forward = lambda x: x
    model = nn.ModuleList([Pair(12, 3), patched, dense().double()])
    with pytest.warns(UserWarning, match="no layer"):
        mixprec.convert(model, "fp8")
    assert len(model[0](batch())) == 2
    assert [row.skipped for row in mixprec.report(model)] == [
        "Pair overrides forward",
        "forward is replaced on the instance",
        "its weight is torch.float64",
    ]


def test_subclass_keeps_its_methods():
    layer = mixprec.convert(Tagged(12, 7), "fp8")
    assert layer.tag() == "tagged"
    assert precision_used(layer, batch()) == "fp8"
    assert type(mixprec.revert(layer)) is Tagged


def test_users_subclass_of_our_layer_keeps_its_forward():
    class Doubled(mixprec.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = mixprec.convert(Doubled(12, 7), "fp8"), batch()
    assert precision_used(layer, x, layer(x) / 2) == "fp8"
    assert precision_used(layer, x, mixprec.revert(layer)(x) / 2) == "stock"


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("revert_first", [False, True])
def test_parametrization_in_any_order(convert_first, revert_first):
    layer = mixprec.convert(dense(), "fp8") if convert_first else dense()
    parametrizations.weight_norm(layer)
    if not convert_first:
        mixprec.convert(layer, "fp8")
    assert precision_used(layer, batch()) == "fp8"
    assert_same(copy.deepcopy(layer)(batch()), layer(batch()))
    if revert_first:
        assert precision_used(mixprec.revert(layer), batch()) == "stock"
    parametrize.remove_parametrizations(layer, "weight")
    if not revert_first:
        assert precision_used(layer, batch()) == "fp8"
        mixprec.revert(layer)
    assert type(layer) is nn.Linear


def test_convert_does_not_run_a_stateful_parametrization():
    layer = parametrizations.spectral_norm(dense())
    before = cloned_state(layer)
    assert_same(cloned_state(mixprec.convert(layer, "bf16")), before)


def test_pruned_layer():
    layer = mixprec.convert(prune.l1_unstructured(dense(), "weight", 0.5), "fp8")
    assert precision_used(layer, batch()) == "fp8"


def test_lazy_layer_stays_converted_after_its_first_call():
    layer = mixprec.convert(nn.LazyLinear(7), "fp8")
    assert [precision_used(layer, batch()) for _ in range(2)] == ["fp8", "fp8"]
    assert type(layer) is mixprec.nn.Linear
    assert type(mixprec.revert(mixprec.convert(nn.LazyLinear(7), "fp8"))) is nn.LazyLinear


@pytest.mark.parametrize("padded", [False, True])
def test_encoder_fast_paths_do_not_bypass_layers(padded):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(block, 2).eval()
    x = torch.randn(2, 5, 16)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    stock = model(x, src_key_padding_mask=mask)
    mixprec.convert(mixprec.convert(model, "bf16"), "fp8")
    ordinary = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        inference = model(x, src_key_padding_mask=mask)
    assert relative_error(inference, ordinary) < 0.1 * relative_error(ordinary, stock)
    rows = mixprec.report(model, x, src_key_padding_mask=mask)
    assert [(row.precision, row.calls) for row in rows] == [("fp8", 1)] * 8
    mixprec.revert(model)
    assert model.use_nested_tensor is True
    assert model.layers[0].activation_relu_or_gelu == 1


def test_tied_weights_stay_one_parameter_with_summed_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 12), nn.Linear(12, 9, bias=False))
    model[1].weight = model[0].weight
    stock = copy.deepcopy(model)
    mixprec.convert(model, "bf16")
    for each in (model, stock):
        each(torch.arange(9)).square().sum().backward()
    assert relative_error(model[0].weight.grad, stock[0].weight.grad) < 1e-2
    model.load_state_dict(cloned_state(model))
    assert model[1].weight is model[0].weight


def test_frozen_layers_stay_frozen():
    model = mlp()
    frozen = cloned_state(model[0].requires_grad_(False))
    mixprec.convert(model, "fp8")
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    train(model, optimizer, range(2))
    assert_same(cloned_state(model[0]), frozen)
    assert model[0].weight.grad is None
    assert len(optimizer.state) == 2


@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_are_never_stale(precision):
    layer = mixprec.convert(dense(), precision)
    for edit in (
        lambda: train(layer, torch.optim.SGD(layer.parameters(), lr=1.0), [0]),
        lambda: layer.load_state_dict(dense(1).state_dict()),
        lambda: layer.weight.data.copy_(dense(2).weight),
    ):
        layer(batch())
        edit()
        assert precision_used(layer, batch()) == precision


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_input(layout):
    layer, x = mixprec.convert(dense(), "fp8"), batch()
    nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=layout)
    assert_same(torch.cat(layer(nested).unbind()), layer(x))


def test_meta_model_converts_and_is_materialised_later():
    with torch.device("meta"):
        layer = mixprec.convert(nn.Linear(12, 7), "fp8", mixprec.DelayedScaling())
        assert layer(torch.empty(3, 12)).shape == (3, 7)
    layer.load_state_dict(dense().state_dict(), assign=True)
    assert precision_used(layer, batch()) == "fp8"


def test_direct_construction():
    layer = mixprec.nn.Linear(12, 7, False, "cpu", torch.bfloat16, precision="fp8")
    assert layer.bias is None
    assert layer(input=batch().bfloat16()).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="input must be a Tensor"):
        layer([1.0])
    with pytest.raises(TypeError, match="dtype"):
        mixprec.nn.Linear(2, 2, dtype=torch.float64)
