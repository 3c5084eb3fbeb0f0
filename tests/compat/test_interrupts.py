"""Ctrl-C or a failed allocation at each line of the adapters' calls, and of what they use."""

import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mixprec
from mixprec._tools.dry_run import dry_run
from mixprec.compat import ipex, paddle
from mixprec.compat.ipex import _toggles
from mixprec.compat.ipex._folding import fold_batch_norms
from mixprec.compat.ipex.quantization import fp8
from support.interrupts import fingerprint, interrupted_per_line

X = torch.arange(18.0).view(1, 2, 3, 3).sin()


def network(blocks=2):
    torch.default_generator.manual_seed(0)
    model = nn.Sequential()
    for _ in range(blocks):
        model += nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    model(X)
    return model.eval()


def assert_one_of(state, *choices):
    assert fingerprint(state) in fingerprint(choices)


def test_folding():
    stock, folded = network(), network()
    fold_batch_norms(folded)
    assert_close(folded(X), stock(X))
    with warnings.catch_warnings(record=True) as caught:
        for model in interrupted_per_line(
            lambda: copy.deepcopy(stock), fold_batch_norms, MemoryError
        ):
            assert_one_of(model.state_dict(), stock.state_dict(), folded.state_dict())
            fold_batch_norms(model)
            assert_one_of(model.state_dict(), folded.state_dict())
    assert not caught


def test_update_scales():
    def make():
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
        mixprec.convert(model, "fp8", mixprec.DelayedScaling(amax_history_len=3))(X)
        return model

    rolled = make()
    mixprec.update_scales(rolled)
    assert rolled.state_dict()["0.amax_history_v1"][0].tolist() == [0, X.abs().max(), 0, 0]
    for model in interrupted_per_line(make, mixprec.update_scales):
        assert_one_of(model.state_dict(), make().state_dict(), rolled.state_dict())
        mixprec.update_scales(model)
        assert_one_of(model.state_dict(), rolled.state_dict())


@pytest.mark.parametrize("master_weight", [True, False])
def test_paddles_decorate(master_weight):
    def make():
        torch.default_generator.manual_seed(0)
        models = [nn.Linear(3, 2, bias=False) for _ in range(2)]
        return models, [torch.optim.SGD(model.parameters(), 0.1) for model in models]

    def decorate(pair):
        paddle.amp.decorate(*pair, "O2", "bfloat16", master_weight, "float64")

    def states(pair):
        return nn.ModuleList(pair[0]).state_dict()

    def trained(pair):
        decorate(pair)
        for model, optimizer in zip(*pair, strict=True):
            model(X.bfloat16()).sum().backward()
            optimizer.step()
        return states(pair)

    decorate(done := make())
    before, expected = states(make()), trained(make())
    for pair in interrupted_per_line(
        make, decorate, within=("compat", "_core/commits", "_optim/attach")
    ):
        assert_one_of(states(pair), before, states(done))
        assert_one_of(trained(pair), expected)


def toggles_in_force():
    """By what they do."""
    x, toggles = X.view(2, 9), _toggles.current()
    product = nn.functional.linear(x, x).tolist()
    return toggles.int8, toggles.bf16, product, torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore:int8 has no configure_file")
@pytest.mark.parametrize(("old", "new"), [(None, torch.int8), (torch.int8, None)])
def test_switching_the_toggles(fresh_toggles, old, new):
    states = []
    for dtype in (old, new):
        ipex.enable_auto_mix_precision(dtype)
        states.append(toggles_in_force())

    def switch(_):
        ipex.enable_auto_mix_precision(new)

    for _ in interrupted_per_line(lambda: ipex.enable_auto_mix_precision(old), switch):
        assert toggles_in_force() in states
        switch(None)
        assert toggles_in_force() == states[1]


def test_a_block_of_toggles(fresh_toggles):
    def run(_):
        with _toggles.changed(bf16=False, int8=True, calibrating=True):
            assert ipex.get_int8_calibration()

    ipex.enable_mix_bf16_fp32()
    ipex.enable_mix_int8_fp32()
    before = _toggles.current(), toggles_in_force()
    for _ in interrupted_per_line(lambda: None, run):
        assert (_toggles.current(), toggles_in_force()) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_leaves_the_model_and_the_toggles(fresh_toggles):
    model = network(1)
    state = copy.deepcopy(model.state_dict())
    scripted = torch.jit.script(model)
    ipex.enable_mix_bf16_fp32()
    for _ in interrupted_per_line(lambda: scripted, ipex.jit.script):
        assert ipex.get_mix_bf16_fp32()
        assert_one_of(scripted.state_dict(), state)


def test_prepare_fp8_leaves_the_original():
    model = nn.Linear(2, 2)
    optimizer, state = torch.optim.SGD(model.parameters()), copy.deepcopy(model.state_dict())
    for _ in interrupted_per_line(lambda: model, lambda model: fp8.prepare_fp8(model, optimizer)):
        assert type(model) is nn.Linear and optimizer.param_groups[0]["params"][0] is model.weight
        assert_one_of(model.state_dict(), state)


def test_reading_an_fp8_checkpoint_leaves_no_class_allowed():
    path = Path(__file__).parents[1] / "data/ipex-2.8-fp8-state.pt"
    for _ in interrupted_per_line(lambda: path, fp8.load_checkpoint):
        assert io.BytesIO not in torch.serialization.get_safe_globals()


def test_a_dry_run_leaves_no_trace():
    def run(model):
        with dry_run(model):
            model.train()(X)

    model = network(1)
    state, buffers = copy.deepcopy(model.state_dict()), list(map(id, model.buffers()))
    for _ in interrupted_per_line(lambda: model, run):
        assert list(map(id, model.buffers())) == buffers and not model[1].training
        assert_one_of(model.state_dict(), state)
