"""python -m mixprec selftest, and bench."""

import re

import pytest

import mixprec
from mixprec._tools.commands import backend_checks
from support.process import python_output, run_python


def test_every_backend_passes_the_operator_checks(backend):
    assert list(backend_checks.check_operators()) == []


def test_selftest_reports_each_kind_of_failure_and_goes_on(variants):
    expected = {
        "transpose.reads_past_end": r"FAILED\n  transpose: crashed \(Segmentation fault\)",
        "transpose.exits": r"FAILED\n  transpose: ended the process",
        "epilogue.fails_at_50_columns": r"FAILED\n  epilogue: \d+ x 50 ",
        "epilogue.fails_when_wide": r"FAILED\n  bf16 Linear, .* the output is .* from float64",
        "gemm_i16.none": r"ok\n1 of 5 backends passed",
    }
    folder = variants(*expected)
    result = run_python("-m", "mixprec", "selftest", *expected, MIXPREC_PLUGIN_PATH=str(folder))
    assert result.returncode == 1
    for name, pattern in expected.items():
        assert re.search(f"{name}: {pattern}", result.stdout), result.stdout


def test_selftest_covers_every_backend_and_fails_for_a_plugin_that_did_not_load(tmp_path):
    result = run_python("-m", "mixprec", "selftest", MIXPREC_PLUGIN_PATH=str(tmp_path / "gone.so"))
    passed = re.findall(r"^(\S+): ok$", result.stdout, re.MULTILINE)
    assert passed == mixprec.backends()[: mixprec.backends().index("portable") + 1]
    assert "gone.so' was not loaded" in result.stdout
    assert result.returncode == 1


@pytest.mark.parametrize("arguments", [("selftest", "abacus"), ("bench", "--budget", "nan")])
def test_a_bad_argument_is_one_line(arguments):
    result = run_python("-m", "mixprec", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert arguments[-1] in line


def test_bench_prints_a_markdown_table():
    output = python_output("-m", "mixprec", "bench", "--budget", "0")
    header, _, *rows = [line.split(" | ") for line in output.splitlines() if line.startswith("|")]
    assert mixprec.backends()[0] in output
    assert "stock fp32" in header[4]
    assert "stock bf16" in header[6]
    assert "best stock" in header[7]
    assert {row[2] for row in rows} == {"bf16", "fp8"}
    for row in rows:
        assert len(row) == len(header)
        assert all(re.match(r"\d+\.\d\dx \(", row[column]) for column in (4, 6))
        fp32, bf16, best = (float(row[column].partition("x")[0]) for column in (4, 6, 7))
        assert best == min(fp32, bf16)
