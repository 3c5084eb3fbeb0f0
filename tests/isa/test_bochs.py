"""The shipped x86 machine code on Bochs, and the choice of backend from its CPUID."""

import errno
import re
from types import SimpleNamespace

import pytest

from bench import results
from bench.__main__ import main
from bench.benchmarks import amx
from isa import machines
from isa.machines import on_bochs


# Guard pages do not work here, so the emulated plug-ins cover overruns.
@pytest.mark.parametrize("backend", ["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni"])
def test_kernels_on_sapphire_rapids(backend):
    run = on_bochs("sapphire_rapids", "check_backends", backend)
    assert run.status == 0, run.output
    assert any("gemm_" in line and f"_{backend}:" in line for line in run.output.splitlines())
    assert re.search(rf"gemm_i8_\w+_{backend}: 0 wrong sums", run.output)


@pytest.mark.parametrize(
    ("cpu", "backend"),
    [
        ("sapphire_rapids", "amx"),
        ("corei7_icelake_u", "avx512_vnni"),
        ("corei7_skylake_x", "avx512"),
        ("corei7_haswell_4770", "avx2"),
    ],
)
def test_choice(cpu, backend):
    run = on_bochs(cpu, "check_backends")
    assert run.status == 0, run.output
    assert f"chosen {backend}\n" in run.output


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"amx_errno": errno.ENOSPC}, "alternate signal stack is too small"),
        ({"amx_errno": errno.EINVAL}, "Linux 5.16"),
        ({"amx_errno": errno.EPERM}, "Operation not permitted"),
        ({"amx_granted": 0}, "granted nothing"),
    ],
)
def test_a_refused_amx_request_falls_back_and_says_why(answer, reason):
    run = on_bochs("sapphire_rapids", "check_backends", **answer)
    assert run.status == 0, run.output
    assert "chosen avx512_vnni\n" in run.output
    (line,) = (line for line in run.output.splitlines() if "unusable amx:" in line)
    assert "refused permission" in line
    assert reason in line


def test_the_amx_estimate_uses_no_tile():
    code = machines.run("objdump", "-d", machines.X86 / "bench/stubbed_amx").output
    assert "vpdpbusd" in code and not re.search(r"%tmm|\t(ldtilecfg|sttilecfg|tilerelease)", code)


def test_the_amx_estimate_runs_as_its_command_does(monkeypatch, tmp_path):
    def run_on_bochs(command, text):
        run = on_bochs("sapphire_rapids", *command)
        assert run.status == 0, run.output
        return run.output

    monkeypatch.setattr(amx, "FEATURES", set())
    monkeypatch.setattr(amx, "build", lambda: "bench/stubbed_amx")
    monkeypatch.setattr(amx, "subprocess", SimpleNamespace(check_output=run_on_bochs))
    main(["amx", "--shapes=64x256x128", "--repeats=3", "--cpu=Toy", f"--results={tmp_path}"])
    (run,) = results.load(tmp_path / "toy/amx.json")
    rows = run.rows
    assert [(row.ours, row.shape) for row in rows] == [
        (name, "64 x 256 x 128") for name in ("bf16", "int8")
    ]
    for row in rows:
        in_kernel, packing, least_busy, most_busy = row.values.values()
        assert in_kernel > 0 and packing > 0 and 0 < least_busy <= most_busy < 100


def test_a_failing_program_is_seen_to_fail():
    run = on_bochs("corei7_skylake_x", "check_backends", "amx")
    assert run.status == 2
    assert "cannot run here" in run.output
