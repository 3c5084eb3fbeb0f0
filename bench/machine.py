"""What the benchmarks need to know about the machine. This module does not import torch."""

import os
import sys
from pathlib import Path

ISA_ENVIRONMENTS = {
    "native": {},
    "avx2": {
        "MIXPREC_BACKEND": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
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


def last_level_cache_bytes() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
    return max(sizes, default=ASSUMED_CACHE_BYTES)
