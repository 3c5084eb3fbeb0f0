"""The NEON backends, and the fallbacks for older CPUs, under qemu."""

import pytest

from isa.machines import on_qemu_arm, on_qemu_x86
from support.caches import L1, write_caches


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


@pytest.mark.parametrize(
    ("midr", "unit"),
    [(0x611F0380, "dotprod"), (0x512F0011, "dotprod"), (0x511F8040, "i8mm"), (0x411FD401, "i8mm")],
    ids=["Apple M2", "Oryon", "another Qualcomm core", "Neoverse V1"],
)
def test_smmla_is_used_only_where_it_is_faster(midr, unit):
    run = on_qemu_arm(f"max,midr={midr}")
    assert run.status == 0, run.output
    assert f"product on gemm_i8_8x8_neon_{unit}:" in run.output


@pytest.mark.parametrize(("model", "unit"), [(0xBE, "f32"), (0xBA, "i16"), (0x9E, "i16")])
def test_gracemont_multiplies_bf16_with_fma(model, unit):
    run = on_qemu_x86(f"Haswell,vendor=GenuineIntel,model={model}")
    assert run.status == 0, run.output
    assert f"product on gemm_{unit}_" in run.output


@pytest.mark.parametrize(("size", "used"), [(1024, 1024), (128, 256), (16384, 2048)])
def test_arm_finds_its_l2_cache(tmp_path, size, used):
    write_caches(tmp_path / "sys/devices/system/cpu/cpu0/cache", *L1, (2, "Unified", f"{size}K", 1))
    assert f"L2 {used} KiB\n" in on_qemu_arm("neoverse-n1", root=tmp_path).output


@pytest.mark.parametrize(("cpu", "total"), [("max", "0x1.000002p+0"), ("neoverse-n1", "0x1p+0")])
def test_bfmmla_rounds_its_sums_to_odd(cpu, total):
    assert f"1 + 2^-30 = {total}\n" in on_qemu_arm(cpu).output
