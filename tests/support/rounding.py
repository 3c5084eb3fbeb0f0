"""Rounding to each format, by ml_dtypes."""

import ml_dtypes
import numpy as np
import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
NUMPY_TYPES = {
    torch.float32: np.float32,
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float16: np.float16,
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
}
FORMATS = [torch.bfloat16, torch.float16, E4M3, E5M2]
FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def bits(tensor):
    return tensor.detach().resolve_neg().view(_INTEGER_TYPES[tensor.itemsize])


def to_numpy(tensor):
    return bits(tensor).numpy().view(NUMPY_TYPES[tensor.dtype])


def from_numpy(array, dtype):
    with np.errstate(all="ignore"):
        stored = np.asarray(array).astype(NUMPY_TYPES[dtype])
    return torch.from_numpy(stored.view(f"i{dtype.itemsize}")).view(dtype)


def widen(tensor):
    with np.errstate(all="ignore"):
        return to_numpy(tensor).astype(np.float32)


def all_codes(dtype):
    half = 1 << (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(_INTEGER_TYPES[dtype.itemsize]).view(dtype)


def finite_amax(tensor):
    values = widen(tensor)
    return np.abs(values[np.isfinite(values)]).max(initial=np.float32(0))


def default_scale(tensor, dtype):
    amax = finite_amax(tensor)
    if amax == 0:
        return 1.0
    return max(float(amax / np.float32(torch.finfo(dtype).max)), 2.0**-126)


def encode(tensor, dtype, scale=1.0):
    """tensor / scale in fp32, rounded to dtype. Finite values saturate in fp8."""
    values = widen(tensor)
    with np.errstate(all="ignore"):
        quotient = values / np.float32(scale)
    if dtype.itemsize == 1:
        limit = torch.finfo(dtype).max
        quotient = np.where(np.isfinite(values), quotient.clip(-limit, limit), quotient)
    return from_numpy(quotient, dtype)


def rounded(tensor, dtype, scale=None):
    """The float64 values that an operator multiplies, given this operand and its scale."""
    if tensor.itemsize == 1:
        stored, scale = tensor, 1.0 if scale is None else float(scale)
    else:
        if scale is None:
            scale = default_scale(tensor, dtype) if dtype.itemsize == 1 else 1.0
        stored = encode(tensor, dtype, float(scale))
    return torch.from_numpy(widen(stored)).double() * float(scale)


def assert_same_bits(actual, expected):
    """Equal bit for bit, signed zeros included. Any NaN matches any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    both_nan = actual.float().isnan() & expected.float().isnan()
    differs = (bits(actual) != bits(expected)) & ~both_nan
    assert not differs.any(), (
        f"{int(differs.sum())} values differ, first at {differs.nonzero()[0].tolist()}: "
        f"{actual.float()[differs][0].item()} for {expected.float()[differs][0].item()}"
    )
