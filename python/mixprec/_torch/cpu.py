"""Which 16-bit instructions torch's own kernels can use. If it cannot say, the answer is no."""

import torch

from mixprec._torch.lookup import private_or


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for bf16 or fp16 on this CPU, emulated ones included."""
    if dtype is torch.float16:
        return bool(private_or("torch:ops.mkldnn._is_mkldnn_fp16_supported", lambda: False)())
    return bool(private_or("torch:ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)())


def has_amx_fp16() -> bool:
    return bool(private_or("torch.cpu:_is_amx_fp16_supported", lambda: False)())
