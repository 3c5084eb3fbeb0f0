"""What the benchmarks need to know about the machine. This module does not import torch."""

import os
import platform
import sys
from pathlib import Path

ISA_ENVIRONMENTS = {
    "native": {},
    "avx2": {
        "MIXPREC_BACKEND": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
    },
}
ASSUMED_CACHE_BYTES = 128 << 20


def hold_to_isa(isa: str) -> None:
    """Limit mixprec and torch's libraries alike to one instruction set."""
    settings = ISA_ENVIRONMENTS[isa]
    if settings and "torch" in sys.modules:
        raise RuntimeError(f"--isa {isa} must be applied before torch is imported")
    os.environ.update(settings)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # Virtual machines often hide the generation in the name.
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def last_level_cache_bytes() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
    return max(sizes, default=ASSUMED_CACHE_BYTES)
