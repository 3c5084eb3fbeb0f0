"""Which backend each kind of CPU gets, and the reasons given."""

import platform
from pathlib import Path

import pytest

from mixprec import _C
from support.caches import L1, write_caches

HASWELL = {"avx2", "fma", "f16c"}
SKYLAKE_X = HASWELL | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
ICE_LAKE = SKYLAKE_X | {"avx512_vnni"}
ZEN_4 = ICE_LAKE | {"avx512_bf16"}
SAPPHIRE_RAPIDS = ZEN_4 | {"avx_vnni", "amx_tile", "amx_bf16", "amx_int8", "amx_permission"}
AMX_REFUSED = SAPPHIRE_RAPIDS - {"amx_permission"}
ARM_V8_2 = {"neon", "dotprod"}
ARM_V8_6 = ARM_V8_2 | {"i8mm", "bf16"}

CPUS = {
    "Nehalem": ("intel", set(), ""),
    "Skylake-X": ("intel", SKYLAKE_X, "avx512 avx2"),
    "Ice Lake": ("intel", ICE_LAKE, "avx512_vnni avx512 avx2"),
    "Cooper Lake": ("intel", ZEN_4, "avx512_vnni avx512 avx512_bf16 avx2"),
    "Sapphire Rapids": (
        "intel",
        SAPPHIRE_RAPIDS,
        "amx avx512_vnni avx512 avx512_bf16 avx_vnni avx2",
    ),
    "AMX refused": ("intel", AMX_REFUSED, "avx512_vnni avx512 avx512_bf16 avx_vnni avx2"),
    "Alder Lake": ("intel", HASWELL | {"avx_vnni"}, "avx_vnni avx2"),
    "Knights Landing": ("intel", HASWELL | {"avx512f"}, "avx2"),
    "Zen 3": ("amd", HASWELL, "avx2"),
    "Zen 4": ("amd", ZEN_4, "avx512_bf16 avx512_vnni avx512 avx2"),
    "Zen 5": ("amd", ZEN_4 | {"avx_vnni"}, "avx512_bf16 avx512_vnni avx512 avx_vnni avx2"),
    "Graviton 1": ("arm", {"neon"}, "neon"),
    "Graviton 2": ("arm", ARM_V8_2, "neon_dotprod neon"),
    "Graviton 3": ("arm", ARM_V8_6, "neon_bf16 neon_i8mm neon_dotprod neon"),
    "bf16 hidden": ("arm", ARM_V8_6 - {"bf16"}, "neon_i8mm neon_dotprod neon"),
    "i8mm hidden": ("arm", ARM_V8_6 - {"i8mm"}, "neon_bf16 neon_dotprod neon"),
    "bf16 alone": ("arm", {"neon", "bf16"}, "neon_bf16 neon"),
    "Apple M1": ("apple", ARM_V8_2, "neon_dotprod neon"),
    "Apple M4": ("apple", ARM_V8_6, "neon_dotprod neon_i8mm neon neon_bf16"),
}


def usable(*cpu, **details):
    return [name for name, can_run, _ in _C.rank_backends(*cpu, **details) if can_run]


def reason(backend, *cpu, **details):
    return next(why for name, _, why in _C.rank_backends(*cpu, **details) if name == backend)


@pytest.mark.parametrize("cpu", CPUS)
def test_order_of_backends(cpu):
    vendor, features, expected = CPUS[cpu]
    assert usable(vendor, features) == [*expected.split(), "portable"]


@pytest.mark.parametrize("hidden", sorted(ICE_LAKE | {"amx_tile", "amx_bf16", "amx_int8"}))
def test_a_feature_hidden_by_a_hypervisor_rules_out_what_builds_on_it(hidden):
    features = SAPPHIRE_RAPIDS - {hidden}
    assert "amx" not in usable("intel", features)
    assert reason("amx", "intel", features).endswith(f"lacks {hidden}")


def test_a_refused_permission_is_told_apart_from_missing_hardware():
    assert "refused permission" in reason("amx", "intel", AMX_REFUSED)
    assert "permission" not in reason("amx", "intel", ICE_LAKE)


@pytest.mark.parametrize(
    ("cpu", "backend", "words"),
    [
        ("Zen 4", "avx512_bf16", "twice the FMA rate"),
        ("Sapphire Rapids", "avx512_bf16", "trails avx512, since vdpbf16ps has half the FMA rate"),
        ("Graviton 3", "neon_bf16", "four times the FMA rate"),
        ("Apple M4", "neon_bf16", "trails neon, since BFMMLA is slower"),
        ("Apple M4", "neon_i8mm", "trails neon_dotprod, since SMMLA is no faster"),
    ],
)
def test_the_reason_explains_the_rank(cpu, backend, words):
    vendor, features, _ = CPUS[cpu]
    assert words in reason(backend, vendor, features)


def test_oryon_prefers_sdot_and_gracemont_fma():
    order = "neon_bf16 neon_dotprod neon_i8mm neon portable"
    assert usable("arm", ARM_V8_6, core="oryon") == order.split()
    vendor, features, order = CPUS["Alder Lake"]
    for backend in order.split():
        assert "bf16 and fp8 use FMA" in reason(backend, vendor, features, core="gracemont")
        assert "use FMA" not in reason(backend, vendor, features)


@pytest.mark.parametrize(
    ("cpu", "left_out", "lost"),
    [
        ("Alder Lake", "avx_vnni", "avx_vnni"),
        ("Sapphire Rapids", "amx", "amx"),
        ("Sapphire Rapids", "avx512_vnni", "amx avx512_vnni avx512_bf16"),
        ("Graviton 3", "neon_i8mm", "neon_i8mm"),
    ],
)
def test_a_backend_that_was_not_built_takes_along_what_builds_on_it(cpu, left_out, lost):
    vendor, features, _ = CPUS[cpu]
    kept = usable(vendor, features, left_out={left_out: "of this"})
    assert kept == [name for name in usable(vendor, features) if name not in lost.split()]
    for name in lost.split():
        why = reason(name, vendor, features, left_out={left_out: "of this"})
        assert why == f"{left_out} was left out of this build, since of this"


@pytest.mark.parametrize(
    ("caches", "kibibytes"),
    [
        ([*L1, (2, "Unified", "1024K", "00000000,00000001"), (3, "Unified", "32768K", "ff")], 1024),
        ([*L1, (2, "Unified", "12288K", "00f")], 3072),
        ([(2, "Instruction", "1024K", 1), (2, "Data", "256K", None)], 256),
        ([*L1, (2, "Unified", None, 1)], 0),  # as where the firmware gives no sizes
        ([*L1, (2, "Unified", "unknown", 1)], 0),
        (L1, 0),
        ([], 0),
    ],
)
def test_a_cores_share_of_the_l2_cache(tmp_path, caches, kibibytes):
    write_caches(tmp_path, *caches)
    assert _C.listed_l2_bytes(str(tmp_path)) == kibibytes * 1024


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_kernel():
    our_names = {"asimd": "neon", "asimddp": "dotprod"}
    listed = {our_names.get(word, word) for word in Path("/proc/cpuinfo").read_text().split()}
    _, detected, _ = _C.cpu()
    assert detected - {"amx_permission"} == listed & (AMX_REFUSED | ARM_V8_6)
