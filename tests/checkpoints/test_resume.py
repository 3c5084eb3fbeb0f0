"""Saving and resuming in one process."""

import collections
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from checkpoints.runs import assert_same, draw, new_model, new_run, seed_all, state_of, train
from support.process import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.mark.parametrize("mode", ["fp8", "bf16", "fp16", "stochastic"])
def test_resuming_is_bit_identical(path, mode):
    run = new_run(0, mode)
    train(run, 3)
    mixprec.save_checkpoint(path, run | {"step": 3})
    train(run, 4)

    resumed = new_run(1, mode)
    assert mixprec.load_checkpoint(path, resumed) == {"step": 3}
    train(resumed, 4)
    assert_same(state_of(resumed), state_of(run))


def test_version_1_still_loads():
    run = new_run(1)
    values = mixprec.load_checkpoint(ROOT / "tests/data/checkpoint_v1.ckpt", run)
    assert_same(state_of(run), values["states"])
    assert_same(draw(), values["draws"])
    assert values["step"] == 3
    assert values["states"]["model"]["0.amax_history_v1"].any()


_KEYS = st.none() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())


@given(
    st.recursive(
        _KEYS | st.floats() | st.booleans() | st.complex_numbers() | st.sets(_KEYS),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
        max_leaves=8,
    )
)
def test_plain_values_come_back(path, value):
    mixprec.save_checkpoint(path, {"value": value})
    assert_same(mixprec.load_checkpoint(path, {}), {"value": value})


def test_tensors_and_arrays_come_back(path):
    matrix = torch.randn(4, 6)
    values = {
        "views": [matrix.T, matrix[1:, ::2], matrix[0, 0], matrix[:0], matrix[:1, 2], matrix[2:]],
        "broadcast": [torch.ones(1).expand(5), torch.ones(()).expand(1)],
        "dtypes": [matrix.to(d) for d in (torch.bfloat16, torch.float8_e5m2, torch.bool)],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "sparse": matrix.relu().to_sparse(),
        "numpy": [np.arange(6).reshape(2, 3)[:, ::-1], np.float64(0.5), np.bool_(1), np.array(2)],
        "others": [torch.bfloat16, matrix.shape, collections.Counter("aab"), -math.inf, "\ud800"],
    }
    mixprec.save_checkpoint(path, values)
    assert_same(mixprec.load_checkpoint(path, {}), values)


def test_equal_tensors_are_stored_once_and_loaded_apart(path):
    mixprec.save_checkpoint(path, {"a": torch.ones(100_000), "b": torch.ones(100_000)})
    assert path.stat().st_size < 420_000
    values = mixprec.load_checkpoint(path, {})
    values["a"].zero_()
    assert values["b"].all()


def test_optimizer_state_takes_the_memory_format_of_its_parameter(path):
    def build(memory_format):
        model = nn.Conv2d(3, 4, 2).to(memory_format=memory_format)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}

    saved, loaded = build(torch.contiguous_format), build(torch.channels_last)
    saved["model"](torch.randn(2, 3, 4, 4)).sum().backward()
    saved["optimizer"].step()
    mixprec.save_checkpoint(path, saved)
    mixprec.load_checkpoint(path, loaded)
    weight = loaded["model"].weight
    assert loaded["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    assert_same(state_of(loaded), state_of(saved))


@pytest.mark.parametrize("kind", ["compiled", "quantized", "lazy"])
def test_other_kinds_of_model(path, kind):
    saved, loaded = new_model().eval(), new_model().eval()
    if kind == "quantized":
        saved, loaded = mixprec.quantize(saved, "int8"), mixprec.quantize(loaded, "int8")
    elif kind == "lazy":
        loaded[0] = nn.LazyLinear(13)
    given = torch.compile(saved, backend="eager") if kind == "compiled" else saved
    mixprec.save_checkpoint(path, {"model": given})
    mixprec.load_checkpoint(path, {"model": loaded})
    inputs = torch.randn(3, 7)
    assert torch.equal(loaded(inputs), saved(inputs))


def test_the_model_alone_loads_without_the_random_state(path):
    run = new_run(0, "bf16")
    mixprec.save_checkpoint(path, run)
    model = new_model()
    seed_all(5)
    expected = draw()
    seed_all(5)
    assert mixprec.load_checkpoint(path, {"model": model}, random_state=False) == {}
    assert draw() == expected
    assert_same(model.state_dict(), run["model"].state_dict())


def test_a_missing_file(path):
    assert mixprec.load_checkpoint(path, new_run(0), missing_ok=True) == {}
    with pytest.raises(FileNotFoundError, match=r"run\.ckpt"):
        mixprec.load_checkpoint(path, {})
