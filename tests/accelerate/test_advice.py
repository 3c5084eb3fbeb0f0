import contextlib
import warnings

import pytest
import torch

import mixprec
from layers.common import batch, mlp
from mixprec._accelerate import advice


@pytest.fixture(autouse=True)
def slow_cpu(monkeypatch):
    monkeypatch.setattr(advice, "unchecked", {torch.bfloat16, torch.float16})
    monkeypatch.setattr(advice, "stock_is_slow", lambda dtype: True)


def with_master_weights(block):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mixprec.master_weights(model, optimizer)
    with block:
        for _ in range(2):
            with torch.autocast("cpu"):
                model(batch()).sum().backward()
            optimizer.step()


def run(change, dtype=torch.float32, autocast=False):
    def use(block):
        torch.compiler.reset()
        model = change(mlp().to(dtype))
        with block, torch.autocast("cpu", enabled=autocast), torch.no_grad():
            model(batch().to(dtype))

    return use


def compiled(model):
    return torch.compile(mixprec.convert(model), fullgraph=True, backend="eager")


WAYS = {
    "master weights": with_master_weights,
    "converted, under autocast": run(mixprec.convert, autocast=True),
    "converted, in bf16": run(mixprec.convert, torch.bfloat16),
    "compiled, in bf16": run(compiled, torch.bfloat16),
    "quantized, under autocast": run(mixprec.quantize, autocast=True),
    "quantized, in fp16": run(mixprec.quantize, torch.float16),
}


def advice_from(way, block=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        way(block or contextlib.nullcontext())
    return [each for each in caught if "mixprec.accelerate()" in str(each.message)]


@pytest.mark.parametrize("name", WAYS)
def test_one_warning_and_only_when_stock_multiplies(name):
    assert not advice_from(WAYS[name], mixprec.accelerate(force=True))
    assert not advice_from(WAYS[name], mixprec.autocast("bf16"))
    assert len(advice_from(WAYS[name])) == 1
    assert not advice_from(WAYS[name])


def test_no_warning_in_float32_or_where_stock_is_fast(monkeypatch):
    assert not advice_from(run(mixprec.convert)) + advice_from(run(mixprec.quantize))
    monkeypatch.setattr(advice, "stock_is_slow", lambda dtype: False)
    assert not advice_from(with_master_weights)


def test_master_weights_leaves_no_step_hook():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        mixprec.master_weights(model, optimizer)
    assert not optimizer._optimizer_step_post_hooks
