"""Whether stock's 16-bit kernels are slow or fast on this CPU."""

import os

import torch

from mixprec import _C
from mixprec._torch.cpu import has_amx_fp16, onednn_supports
from mixprec._torch.dynamo import cached_constant

# The limits on oneDNN that leave it AVX-512 but no bf16 instructions.
_NO_BF16 = ("AVX512_CORE", "AVX512_CORE_VNNI")


def stock_is_slow(dtype: torch.dtype) -> bool:
    """Whether stock emulates this dtype, which takes several times as long as float32."""
    return not (torch.backends.mkldnn.enabled and _has_instructions(dtype))


def stock_is_native(dtype: torch.dtype) -> bool:
    """Whether stock multiplies this dtype with instructions that are faster than float32's."""
    return not stock_is_slow(dtype) and _instructions_pay(dtype)


@cached_constant
def _has_instructions(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.float16:
        return onednn_supports(dtype)
    # oneDNN also claims bf16 with plain AVX-512, where it emulates it.
    _, features, _ = _C.cpu()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    if "avx512f" in features and ("avx512_bf16" not in features or limit.upper() in _NO_BF16):
        return False
    return onednn_supports(dtype)


@cached_constant
def _instructions_pay(dtype: torch.dtype) -> bool:
    vendor, features, _ = _C.cpu()
    if dtype is torch.float16 and vendor in ("intel", "amd"):
        # Without fp16 tiles, oneDNN converts to float32.
        return "amx_permission" in features and has_amx_fp16()
    if dtype is torch.float16:
        return True
    # vdpbf16ps has half the FMA rate on Intel, and BFMMLA is slower than FMA on Apple.
    if vendor == "intel":
        return {"amx_bf16", "amx_permission"} <= features
    return vendor != "apple" and not features.isdisjoint(("avx512_bf16", "bf16"))
