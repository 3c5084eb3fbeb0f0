"""Every Python sample in the README and the manual runs by itself, as it is printed."""

import multiprocessing

import pytest

import mixprec
from docs import runner
from docs.pages import MANUAL, name_of, samples
from support.process import ROOT

SAMPLES = [
    pytest.param(str(page), line, code, id=f"{name_of(page)}:{line}")
    for page in MANUAL
    for line, code in samples(page, "python")
]


@pytest.fixture(scope="module")
def context():
    """Samples change global state, so each gets a process. They share the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mixprec", "torch._dynamo", "transformers", "peft"])
    return context


def exit_code(context, *arguments):
    process = context.Process(target=runner.run, args=arguments)
    process.start()
    process.join(120)
    process.kill()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(("page", "line", "code"), SAMPLES)
def test_a_sample_runs(context, page, line, code, tmp_path):
    assert exit_code(context, page, line, code, tmp_path) == 0, "see the captured stderr"


def test_a_sample_without_its_imports_fails(context, tmp_path):
    assert exit_code(context, "page.md", 0, "mixprec.backends()", tmp_path) == 1


def test_no_sample_is_missed():
    assert len(SAMPLES) == sum(page.read_text().count("```py") for page in MANUAL) > 0


def test_the_calibration_file_loads(tmp_path):
    [(_, text)] = samples(ROOT / "docs/internals/formats.md", "json")
    (tmp_path / "ranges.json").write_text(text)
    assert mixprec.Calibration.load(tmp_path / "ranges.json").unvisited == ["auxiliary"]
