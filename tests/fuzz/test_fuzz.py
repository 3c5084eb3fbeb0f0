"""The first seeds of each fuzzer."""

import os

import pytest

from support.process import run_python


@pytest.mark.parametrize(
    ("name", "cases"), [("operators", 300), ("calibrations", 400), ("checkpoints", 100)]
)
def test_nothing_is_found(name, cases):
    path = os.pathsep.join(["tests", *filter(None, [os.environ.get("PYTHONPATH")])])
    result = run_python("-m", "fuzz", name, "--seed=0", f"--cases={cases}", PYTHONPATH=path)
    assert f"{name}: {cases} cases from 0, 0 failed" in result.stdout, result.stdout + result.stderr
