"""Times are corrected for the machine's pace only where fp32's follow it."""

import random

import pytest

from mixprec._tools.compare.pace import Sample, steadied

PACES = [1.0, 1.1, 1.5, 2.0, 1.2, 1.0, 1.9]


def test_a_slow_spell_is_taken_out():
    fp32 = [Sample(10 * pace, pace) for pace in PACES]
    assert steadied([Sample(2 * 1.8, 1.8), Sample(2.0, 1.0)], fp32) == pytest.approx([2.4, 2.4])


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_work_that_only_waits_is_left_alone(noise):
    rng = random.Random(0)
    fp32 = [Sample(10 + noise * rng.random(), pace) for pace in PACES * 9]
    assert steadied([Sample(3.0, 1.8)], fp32) == [3.0]
