"""The x86 kernel sources as emulated plug-ins: their tables, the operator suite, and training."""

import re
import signal

import pytest

import mixprec
from isa.machines import X86, run
from support.process import python_output, run_python

BACKENDS = ["amx", "avx512", "avx512_bf16", "avx512_vnni", "avx_vnni"]
PLUGINS = str(X86 / "plugins")


@pytest.mark.parametrize("backend", BACKENDS)
def test_tables(backend):
    result = run(X86 / "check_plugin", f"{PLUGINS}/{backend}_emulated.so")
    assert result.status == 0, result.output


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_operator_suite(backend):
    if backend in mixprec.backends():
        pytest.skip("`make test` runs the suite on the real instructions")
    # The guard's sweeps are slow here, and the same code whichever int16 kernel multiplies.
    rest = ["--ignore=tests/ops/test_contract.py"]
    if backend in ("amx", "avx512_bf16"):  # Attention and programs take another way on a bf16 unit.
        rest = ["tests/compile/test_attention.py", "tests/compile/test_programs.py"]
    result = run_python(
        *("-m", "pytest", "tests/ops", *rest, "-k", f"{backend}_emulated", "-rfEp", "-q"),
        MIXPREC_PLUGIN_PATH=PLUGINS,
    )
    if result.returncode != 0:
        pytest.fail(re.sub(r"PASSED .*\n", "", result.stdout) + result.stderr, pytrace=False)
    passed = re.findall(r"^PASSED .*?\[(\w+)_emulated", result.stdout, re.MULTILINE)
    assert set(passed) == {backend}


def test_training():
    lines = python_output("tests/isa/train.py", MIXPREC_PLUGIN_PATH=PLUGINS).splitlines()
    runs = {tuple(line.split()[:2]): line.split()[2:] for line in lines}
    first, last = map(float, runs["stock", "fp32"][:2])
    assert last < first / 4
    for backend in BACKENDS:
        for precision, tolerance in [("bf16", 0.02), ("fp8", 0.15)]:
            _, loss, *kernels = runs[f"{backend}_emulated", precision]
            assert float(loss) == pytest.approx(last, rel=tolerance)
            assert any(kernel.endswith(backend) for kernel in kernels)


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("wrong_operand", 1, "gemm_bf16: "),
        ("unconfigured", -signal.SIGABRT, "tiles are not configured"),
        ("overrun", -signal.SIGSEGV, ""),
    ],
)
def test_a_broken_amx_kernel_is_caught(mistake, status, words):
    result = run(X86 / "check_plugin", X86 / f"broken/{mistake}/{mistake}.so")
    assert result.status == status
    assert words in result.output


def test_a_broken_amx_kernel_fails_the_operator_suite():
    result = run_python(
        *("-m", "pytest", "tests/ops/test_linear.py", "-k", "amx_emulated", "-x"),
        MIXPREC_PLUGIN_PATH=str(X86 / "broken/wrong_operand"),
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
