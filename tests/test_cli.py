"""python -m mixprec"""

import mixprec
from support.process import python_output, run_python


def backend_line(output):
    return next(line for line in output.splitlines() if line.lower().startswith("backend"))


def test_info_names_the_best_backend_and_the_others():
    output = python_output("-m", "mixprec", "info")
    assert mixprec.backends()[0] in backend_line(output)
    assert all(name in output for name in mixprec.backends())


def test_info_says_when_the_environment_chose():
    line = backend_line(python_output("-m", "mixprec", "info", MIXPREC_BACKEND="portable"))
    assert "portable" in line
    assert "MIXPREC_BACKEND" in line


def test_an_unknown_backend_in_the_environment_is_an_error():
    result = run_python("-m", "mixprec", "info", MIXPREC_BACKEND="abacus")
    assert result.returncode > 0
    assert "MIXPREC_BACKEND" in result.stderr
    assert "abacus" in result.stderr


def test_an_unknown_command_shows_the_usage():
    result = run_python("-m", "mixprec", "dance")
    assert result.returncode == 2
    assert "info" in result.stderr
