"""Between fp32 values and 16-bit parameters, outside the fused kernels."""

import torch
from torch import Tensor

_INFINITY = 0x7F80  # Its bits in bf16.


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, ties away from zero, and the int16 that its fp32 bits fall short by."""
    bits = value.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)
    nearest = (bits + 0x8000).bitwise_right_shift_(16).to(torch.int16)
    return nearest.view(torch.bfloat16), bits.to(torch.int16)


def join(weight: Tensor, low: Tensor) -> Tensor:
    """Undoes `split`. A weight that the user has set to zero or infinity stays so."""
    magnitude = weight.view(torch.int16) & 0x7FFF
    if magnitude.numel() and magnitude.max() >= _INFINITY:
        low = low.masked_fill((magnitude == _INFINITY) & (low > 0), 0)
    value = weight.float()
    # The clamp is 0 for a zero weight and else 1. Multiplying is quicker than masking.
    value.view(torch.int32).add_(magnitude.clamp_(max=1).mul_(low).int())
    return value


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: int) -> Tensor:
    """One of the two neighbours of each value, so that the mean is the value itself."""
    nearest = value.to(dtype)
    error = value - nearest
    other = torch.nextafter(nearest, (error * torch.inf).to(dtype))
    generator = torch.Generator().manual_seed(noise)
    draw = torch.rand(value.shape, generator=generator, dtype=torch.float32)
    # For an exact or a non-finite value the share is NaN or 0, which no draw is below.
    return torch.where(draw < error / (other.float() - nearest), other, nearest)


def noise_for(seed: int, step: int, index: int) -> int:
    """A 32-bit seed for one parameter in one step. The multipliers are SplitMix64's."""
    mixed = 0
    for part in (seed, step, index):
        mixed = (mixed + part + 1) * 0x9E3779B97F4A7C15 % 2**64
        mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 % 2**64
        mixed ^= mixed >> 29
    return mixed >> 32
