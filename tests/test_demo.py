"""The demo runs end to end at a tiny size. Its times are not judged."""

import re

from support.process import python_output, run_python


def test_the_demo_learns_in_every_precision():
    flags = ["--steps=40", "--width=64", "--layers=1", "--batch=8", "--learning-rate=0.01"]
    output = python_output("examples/demo.py", *flags)
    rows = [line.split() for line in output.splitlines()[-5:]]
    assert [row[0] for row in rows] == ["fp32", "stock-bf16", "bf16", "fp8", "int8"]
    del rows[1]  # It stops early if it is slow.

    untrained = float(re.search(r"before training: ([\d.]+)", output)[1])
    fp32, bf16, fp8, int8 = (float(row[1]) for row in rows)
    assert fp32 < 0.7 * untrained
    assert abs(bf16 / fp32 - 1) < 0.01
    assert abs(int8 / fp32 - 1) < 0.01
    assert abs(fp8 / fp32 - 1) < 0.02

    peaks = [float(row[-1]) for row in rows]
    assert peaks[0] > peaks[1] > peaks[2]


def test_the_demo_refuses_a_width_that_does_not_fit_its_heads():
    result = run_python("examples/demo.py", "--width=100")
    assert result.returncode == 2
    assert "--width must be" in result.stderr
