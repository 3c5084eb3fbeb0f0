"""The checkpoints, states and scale files that version 1 wrote still load whole."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mixprec
from mixprec.compat import ipex
from mixprec.compat.ipex import _toggles
from released.outputs import assert_as_released
from released.write import MODELS, images
from released.write_checkpoints import QUANTIZED, Regression, compressed_run, executor_run
from support.interrupts import fingerprint
from support.one_rank import one_rank

FILES = Path(__file__).parents[1] / "data" / "released_v1" / "checkpoints"
RESULTS = torch.load(FILES / "results.pt")


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_model(name):
    (make, change), (input, expected) = MODELS[name], RESULTS[name]
    torch.manual_seed(1)
    model, other_input = make()
    change(model, other_input)
    assert b"weight_format_v1" in (FILES / f"{name}.ckpt").read_bytes()
    mixprec.load_checkpoint(FILES / f"{name}.ckpt", {"model": model})
    with torch.no_grad(), mixprec.exact():
        assert_as_released(f"{name}.ckpt", model.eval()(input), expected)


def test_executor_with_masters_and_paddles_scaler():
    run, (states, input, losses) = executor_run(), RESULTS["executor"]
    mixprec.load_checkpoint(FILES / "executor.ckpt", run)
    assert fingerprint({name: x.state_dict() for name, x in run.items()}) == fingerprint(states)
    run["executor"].load_state_dict(states["executor"])
    assert_close(run["executor"](input), losses, rtol=2e-3, atol=0)


def test_two_ranks_with_shards_and_error_feedback_load_on_one():
    (first, weights), (second, _) = RESULTS["two_ranks"]
    mean = {name: (x + second["residuals"][name]) / 2 for name, x in first["residuals"].items()}
    with one_rank():
        run, plain = compressed_run() | {"sharded": Regression()}, compressed_run()["compression"]
        mixprec.load_checkpoint(FILES / "two_ranks.ckpt", run)
    plain.load_state_dict([first, second])
    assert_close(run["sharded"].state_dict(), weights, rtol=0, atol=0)
    assert mean["0.weight"].any()
    for compression in (run["compression"], plain):
        assert_close(compression.state_dict()["residuals"], mean, rtol=0, atol=0)


def test_amp_conf():
    (model, _), (state, input, expected) = images(), RESULTS["amp_conf"]
    model.load_state_dict(state)
    with _toggles.changed(table=_toggles.ScaleTable()), torch.no_grad():
        conf = ipex.AmpConf(torch.int8, FILES / "amp_conf.json")
        with ipex.AutoMixPrecision(conf):
            assert_close(model(input), expected, rtol=1e-4, atol=1e-5)


def test_a_pickled_wrapper_and_its_executor():
    wrapper, input = torch.load(FILES / "poptorch.pickle", weights_only=False), torch.randn(4, 4)
    assert_close(wrapper(input), wrapper.model(input))


def test_a_pickled_training_wrapper_and_loader_go_on_where_they_were():
    wrapper, loader, losses = torch.load(FILES / "poptorch_training.pickle", weights_only=False)
    assert_close(list(map(wrapper, loader)), losses)
