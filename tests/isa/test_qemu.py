"""The NEON backends, and the fallbacks for older CPUs, under qemu."""

import pytest

from isa.machines import on_qemu_arm, on_qemu_x86


@pytest.mark.parametrize(
    ("cpu", "backend"),
    [
        ("max", "neon_bf16"),
        ("cortex-a72", "neon"),
        ("neoverse-n1", "neon"),
        ("cortex-a72", "portable"),
    ],
)
def test_arm_kernels(cpu, backend):
    run = on_qemu_arm(cpu, backend)
    assert run.status == 0, run.output
    assert any("gemm_" in line and f"_{backend}:" in line for line in run.output.splitlines())


@pytest.mark.parametrize(
    ("machine", "cpu", "backend"),
    [
        (on_qemu_arm, "max", "neon_bf16"),
        (on_qemu_arm, "neoverse-n1", "neon"),
        (on_qemu_arm, "cortex-a72", "neon"),
        (on_qemu_x86, "qemu64", "portable"),
        (on_qemu_x86, "Nehalem", "portable"),
        (on_qemu_x86, "SandyBridge", "portable"),
        (on_qemu_x86, "Haswell", "avx2"),
        (on_qemu_x86, "Haswell,-xsave", "portable"),  # As if the system did not save AVX state.
    ],
)
def test_choice(machine, cpu, backend):
    run = machine(cpu)
    assert run.status == 0, run.output
    assert f"chosen {backend}\n" in run.output
