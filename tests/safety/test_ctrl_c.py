"""Real signals, in the blocks that postpone them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixprec._core.commits import ctrl_c_postponed


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press(times, survived):
    with ctrl_c_postponed():
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
            survived.append(True)
    return survived


@pytest.mark.parametrize("times", [1, 2])
def test_only_the_first_waits_for_the_end_of_the_block(times):
    survived = []
    with pytest.raises(KeyboardInterrupt):
        press(times, survived)
    assert survived == [True]


def test_without_a_signal_and_in_other_threads_nothing_happens():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(press, 0, []).result() == press(0, []) == []
