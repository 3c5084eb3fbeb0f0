"""The demo runs end to end at a tiny size. Its times are not judged."""

import re

from support.process import python_output, run_python


def test_the_demo_learns_in_every_precision():
    flags = ["--steps=40", "--width=64", "--layers=1", "--batch=8", "--learning-rate=0.01"]
    output = python_output("examples/demo.py", *flags)
    rows = [line.split() for line in output.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["fp32", "bf16", "fp8"]

    untrained = float(re.search(r"before training: ([\d.]+)", output)[1])
    fp32, bf16, fp8 = (float(row[1]) for row in rows)
    assert fp32 < 0.7 * untrained
    assert abs(bf16 / fp32 - 1) < 0.01
    assert abs(fp8 / fp32 - 1) < 0.02

    saved = [int(row[-1].replace(",", "")) for row in rows]
    assert saved[0] > saved[1] > saved[2]


def test_the_demo_refuses_a_width_that_does_not_fit_its_heads():
    result = run_python("examples/demo.py", "--width=100")
    assert result.returncode == 2
    assert "--width must be" in result.stderr
