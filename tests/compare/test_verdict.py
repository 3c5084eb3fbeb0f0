"""Which candidate `compare` calls the best. A pretended clock gives the times."""

import itertools
import time

import pytest
import torch
from torch import nn

import mixprec
from mixprec._tools.compare import trials


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when it is told to."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def kind_of(layer):
    return (
        {"Linear": "bf16", "QuantizedLinear": "int8"}[type(layer).__name__]
        if type(layer) is not nn.Linear
        else "fp32"
    )


@pytest.fixture
def compare(only, clock):
    only("bf16", "int8")

    def call(tolerance=None, drift=lambda: 1, **seconds):
        input, turns = torch.randn(4, 64), {k: itertools.cycle(x) for k, x in seconds.items()}

        def run(layer):
            clock(next(turns[kind_of(layer)]) * drift())
            return layer(input)

        return mixprec.compare(nn.Linear(64, 64), run, tolerance=tolerance)

    return call


def test_the_best_is_the_fastest_within_the_tolerance(compare):
    seconds = {"fp32": [4], "bf16": [2], "int8": [1]}
    result = compare(**seconds)
    assert [(x.seconds, x.speedup) for x in result] == [(4, 1), (2, 2), (1, 4)]
    assert "is int8: 4.00x as fast as stock fp32" in str(result)
    assert "noise" not in str(result)
    between = (result["bf16"].error + result["int8"].error) / 2
    assert compare(between, **seconds).best.name == "bf16"
    assert compare(0, **seconds).best.name == "stock fp32"


def test_it_says_when_stock_wins(compare):
    result = compare(fp32=[1], bf16=[2], int8=[3])
    assert result.best.code == "model"
    assert "Stock PyTorch is the fastest" in str(result)


@pytest.mark.parametrize("bf16", [[1.02], [0.9, 1.2, 1.5]])
def test_it_says_when_two_are_within_noise(compare, bf16):
    result = compare(fp32=[4], bf16=bf16, int8=[1])
    assert result.best.name == "int8"
    assert "Within noise of it: bf16." in str(result)
    assert "too much to trust" not in str(result)


def test_it_says_when_the_times_are_too_noisy_to_trust(compare):
    assert "too much to trust" in str(compare(fp32=[4], bf16=[0.5, 2, 2.1], int8=[1]))


def test_a_machine_that_slows_down_does_not_change_the_ranking(compare):
    slowness = (1.03**x for x in itertools.count())
    result = compare(drift=slowness.__next__, fp32=[1.2], bf16=[1.1], int8=[1])
    assert result["int8"].speedup == pytest.approx(1.2, rel=0.05)
    assert result.best.name == "int8"


def test_a_gain_that_may_be_drift_is_called_noise(compare):
    """fp32 slows down for good after the first candidate, which is no fault of a candidate's."""
    result = compare(fp32=[1] * 7 + [100] * 6, bf16=[1], int8=[200])
    assert "Within noise of it: stock fp32" in str(result)


def test_slow_first_runs_of_fp32_do_not_lengthen_every_time(compare):
    result = compare(fp32=[5] * 7 + [4] * 6, bf16=[2], int8=[1])
    assert (result["stock fp32"].seconds, result["int8"].seconds) == (4, 1)


class Slow(nn.Linear):
    """Takes a second in each pass, and ten under autocast in the one that is named."""

    def __init__(self, clock, slow_pass, log):
        super().__init__(8, 8)
        self.spend = lambda now, is_slow: (
            log.append(is_slow) or clock(10 if is_slow and now == slow_pass else 1)
        )

    def forward(self, input):
        is_slow = torch.is_autocast_enabled("cpu")
        self.spend("forward", is_slow)
        output = super().forward(input)
        output.register_hook(lambda _: self.spend("backward", is_slow))
        return output


@pytest.mark.parametrize(("slow_pass", "calls"), [("forward", 13), ("backward", 31)])
def test_a_candidate_that_is_far_too_slow_is_left_in_its_first_run(
    only, clock, monkeypatch, slow_pass, calls
):
    only("stock bf16, autocast")
    monkeypatch.setattr(trials, "GRACE_SECONDS", 1)
    log, input = [], torch.randn(4, 8)
    model = nn.Sequential(*(Slow(clock, slow_pass, log) for _ in range(20)))
    result = mixprec.compare(model, lambda each: each(input).sum(), training=True)
    assert "Abandoned: a run took over 121.0 s, against fp32's 40 s" in str(result)
    assert sum(log) == calls  # of 40
    with pytest.raises(ValueError, match="Abandoned"):
        result["stock bf16, autocast"].apply(model)
