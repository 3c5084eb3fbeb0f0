"""Paired timing, on a clock that only the calls move."""

import contextlib
import gc
from types import SimpleNamespace

import pytest

from mixprec._tools import timing


@pytest.fixture
def side(monkeypatch):
    """Makes sides whose calls take the given seconds in turn, and then the last for good."""
    clock = SimpleNamespace(now=0.0, log=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def make(name, *seconds, setup=0):
        left = list(seconds)

        def call():
            clock.log.append(name)
            clock.now += left.pop(0) if len(left) > 1 else left[0]

        @contextlib.contextmanager
        def around():
            clock.now += setup
            yield

        return timing.Side(call, around)

    make.log = clock.log
    return make


def test_the_speedup_is_the_median_of_paired_ratios_without_the_first_call(side):
    [[result]] = timing.alternate([side("a", 99, 1, 2, 4)], [side("b", 7, 1, 3, 2)], budget=0)
    assert result.ratios == [1, 1.5, 0.5]
    assert (result.speedup, result.quartiles) == (1, (0.75, 1.25))


def test_each_side_takes_each_place_and_none_follows_itself(side):
    timing.alternate([side("a", 1), side("b", 1)], [side("c", 1)], budget=0)
    assert "".join(side.log) == "abc" + "abc" + "bca" + "cab"


def test_short_calls_repeat_and_their_surroundings_are_not_timed(side):
    assert timing.sample(side("a", 2**-10, setup=8)) == 2**-10
    assert len(side.log) == 6


def test_a_far_slower_peer_sits_out(side):
    [[close, slow]] = timing.alternate([side("a", 2)], [side("b", 3), side("c", 60)], budget=1)
    assert (close.ratios, slow.ratios, slow.quartiles) == ([1.5] * 3, [30], None)


def test_a_slow_side_of_ours_never_sits_out(side):
    [fast], [slow] = timing.alternate([side("a", 1), side("b", 50)], [side("c", 5)], budget=0)
    assert (fast.ratios, slow.ratios) == ([5] * 3, [0.1] * 3)


def test_the_collector_is_back_on_after_an_interrupt(side):
    def interrupt():
        if not gc.isenabled():
            raise KeyboardInterrupt
        side("a", 1).call()

    with pytest.raises(KeyboardInterrupt):
        timing.alternate([timing.Side(interrupt)], [side("b", 1)], budget=0)
    assert gc.isenabled()
