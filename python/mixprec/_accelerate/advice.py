"""Says once to call ``accelerate``, if our own calls hand 16-bit tensors to slow stock kernels."""

import warnings

import torch

from mixprec._accelerate.native import stock_is_slow
from mixprec._core.precedence import resolve
from mixprec._torch.dynamo import constant_when_compiled

# The dtypes that may still get the warning. Each is looked at only once.
unchecked = {torch.bfloat16, torch.float16}


class _Usage:
    # Whether a region has taken over stock's products since `master_weights` was last called.
    has_region = False


usage = _Usage()


@constant_when_compiled
def warn_if_slow(dtype: torch.dtype) -> None:
    if dtype not in unchecked or resolve(kernel=dtype) is not None:
        return
    unchecked.discard(dtype)
    if stock_is_slow(dtype):
        warnings.warn(
            f"this model computes in {dtype}, which PyTorch emulates here, so any product outside "
            "mixprec's layers, such as attention, is several times slower than in float32; "
            "call mixprec.accelerate() once at the start of the program",
            stacklevel=1,
        )


def warn_after_step(dtype: torch.dtype | None) -> None:
    """For 16-bit parameters. Only at a step is it known how the model is run."""
    if dtype is not None and not usage.has_region:
        warn_if_slow(dtype)
