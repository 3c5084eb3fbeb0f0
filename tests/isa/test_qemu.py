"""The NEON backends, and the fallbacks for older CPUs, under qemu."""

import pytest

from isa.machines import on_qemu_arm, on_qemu_x86


@pytest.mark.parametrize(
    ("cpu", "backend"),
    [
        ("max", "neon_bf16"),
        ("max", "neon_i8mm"),
        ("neoverse-n1", "neon_dotprod"),
        ("cortex-a72", "neon"),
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
        (on_qemu_arm, "neoverse-n1", "neon_dotprod"),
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


def test_a_cpu_with_bf16_and_i8mm_uses_both():
    output = on_qemu_arm("max").output
    assert "product on gemm_bf16_8x12_neon_bf16:" in output
    assert "product on gemm_i8_8x8_neon_i8mm:" in output
