import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from layers.common import batch, dense
from mixprec._autocast import lists
from support.contract import relative_error
from support.differential import assert_agrees, outcome
from support.same import assert_same


def test_levels():
    def dtypes(level):
        with mixprec.autocast("bf16", level=level):
            y = dense()(batch())
            return y.dtype, y.relu().dtype, y.softmax(-1).dtype, F.mse_loss(y, y).dtype

    low, full = torch.bfloat16, torch.float32
    assert dtypes("O0") == (full, full, full, full)
    assert dtypes("O1") == (low, low, full, full)
    assert dtypes("O2") == (low, low, low, full)


def test_o1_keeps_fp16_from_overflowing():
    x = torch.full((100,), 1000.0).half()
    with mixprec.autocast("fp16"):
        assert (float(x.sum()), float((x**2)[0])) == (1e5, 1e6)


@pytest.mark.parametrize("entry", ["softmax", torch.softmax, F.softmax, torch.Tensor.softmax])
def test_one_entry_covers_every_spelling(entry):
    region, x = mixprec.autocast("bf16", allow=[entry]), batch()
    assert "softmax" in region.allowed - region.denied
    with region:
        results = [torch.softmax(x, 1), F.softmax(input=x, dim=1), x.softmax(1), nn.Softmax(1)(x)]
    assert_same(results, [x.bfloat16().softmax(1)] * 4)


def test_operators_lists_of_tensors_and_in_place_calls():
    x = batch().bfloat16()
    with mixprec.autocast("bf16", deny={"add", "cat", "matmul", "relu"}):
        assert {y.dtype for y in (x + x, 1 + x, torch.cat([x, x]), x @ x.T)} == {torch.float32}
        x += 1
        assert F.relu(x, inplace=True) is x
    assert_same(x, (batch().bfloat16() + 1).relu())


LAYERS = {
    "linear": lambda: nn.Linear(12, 5),
    "conv1d": lambda: nn.Conv1d(6, 4, 3),
    "conv_transpose1d": lambda: nn.ConvTranspose1d(6, 4, 3),
    "multi_head_attention_forward": lambda: nn.MultiheadAttention(12, 2),
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_denied_layer_runs_in_fp32(name, precision, converted):
    layer = LAYERS[name]()
    inputs = [batch()] * (3 if "attention" in name else 1)
    expected = layer(*inputs)
    if converted:
        mixprec.convert(layer, "fp16")
    with mixprec.autocast(precision, deny=[name]):
        assert_same(layer(*inputs), expected)


def test_an_inner_region_replaces_the_lists():
    with mixprec.autocast(deny=["linear"]), mixprec.autocast():
        assert dense()(batch()).dtype == torch.bfloat16


@pytest.mark.parametrize("listed, dtype", [("allow", torch.float32), ("deny", torch.bfloat16)])
def test_running_statistics_are_still_updated(listed, dtype):
    layer = nn.BatchNorm1d(12).to(dtype)
    reference = copy.deepcopy(layer).float()
    with mixprec.autocast("bf16", **{listed: [F.batch_norm]}):
        output = layer(batch().to(dtype))
    output.sum().backward()
    assert output.dtype != dtype
    assert relative_error(output, reference(batch())) < 0.01
    assert relative_error(layer.running_mean, reference.running_mean) < 0.01


RECURRENT = [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell]


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_layers_run_in_fp32_where_stock_emulates_bf16(kind, monkeypatch):
    monkeypatch.setattr(lists, "stock_is_native", lambda dtype: False)
    layer, x = kind(12, 5), batch().bfloat16()
    with mixprec.autocast("bf16"):
        output = layer(x)
        assert torch.is_autocast_enabled("cpu")
    assert_same(output, layer(x.float()))


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_layers_follow_torch_autocast_where_bf16_is_native(kind, monkeypatch):
    monkeypatch.setattr(lists, "stock_is_native", lambda dtype: True)
    layer = kind(12, 5)
    with mixprec.accelerate(force=True):  # For a CPU on which oneDNN has no bf16 LSTM.
        with torch.autocast("cpu"):
            expected = layer(batch())
        with mixprec.autocast("bf16"):
            assert_same(layer(batch()), expected)


def test_unusual_operands_and_a_named_dtype_are_not_cast():
    x = batch().bfloat16()
    calls = [
        lambda: torch.softmax(x.to_mkldnn(), 1).to_dense(),
        lambda: x.to_sparse().log1p().to_dense(),
        lambda: torch._efficientzerotensor(3, dtype=torch.bfloat16).exp(),
        lambda: x.norm(dtype=torch.bfloat16),
    ]
    for call in calls:
        expected = outcome(call)
        with mixprec.autocast("bf16"):
            ours = outcome(call)
        assert_agrees(ours, expected, "")
        assert getattr(ours, "dtype", None) == getattr(expected, "dtype", None)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"deny": ["sofmax"]}, "unknown operator 'sofmax'; did you mean 'softmax'"),
        ({"deny": [nn.Linear]}, "did you mean 'linear'"),
        ({"allow": [lambda x: x]}, "torch's own functions"),
        ({"allow": ["relu_"]}, "did you mean 'relu'"),
        ({"allow": None}, "allow must be a list"),
        ({"allow": ["mul"], "deny": [torch.multiply]}, "both name mul"),
        ({"precision": "fp8", "allow": ["relu"]}, "only products"),
        ({"level": 1}, "level"),
    ],
)
def test_bad_lists(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixprec.autocast(**arguments)
