"""Which backend each kind of CPU gets, and the reasons given."""

import platform
from pathlib import Path

import pytest

from mixprec import _C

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
    "Apple M4": ("apple", ARM_V8_6, "neon_i8mm neon_dotprod neon neon_bf16"),
}


def usable(vendor, features):
    return [name for name, can_run, _ in _C.rank_backends(vendor, features) if can_run]


def reason(backend, vendor, features):
    return next(why for name, _, why in _C.rank_backends(vendor, features) if name == backend)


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
    ],
)
def test_the_reason_explains_the_rank(cpu, backend, words):
    vendor, features, _ = CPUS[cpu]
    assert words in reason(backend, vendor, features)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_kernel():
    our_names = {"asimd": "neon", "asimddp": "dotprod"}
    listed = {our_names.get(word, word) for word in Path("/proc/cpuinfo").read_text().split()}
    _, detected, _ = _C.cpu()
    assert detected - {"amx_permission"} == listed & (AMX_REFUSED | ARM_V8_6)
