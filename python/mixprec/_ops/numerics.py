"""How a layer rounds, and the integers that tell the kernels so."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from mixprec._ops.state import ALWAYS_EXACT, thread_state
from mixprec._recipes import CurrentScaling, DelayedScaling, Format, Recipe, parse_format

# In the order of mp_dtype.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = DTYPES[:3]
FP8_DTYPES = DTYPES[3:]

_FORMAT_CODES = {
    "bf16": (1, 1),
    "fp16": (2, 2),
    Format.E4M3.value: (3, 3),
    Format.E5M2.value: (4, 4),
    Format.HYBRID.value: (3, 4),
}

# Forward format, gradient format, margin, power-of-two scales, most recent amax, exact, records.
Settings = Sequence[int]
_EXACT = 5


@dataclass(frozen=True)
class Numerics:
    precision: str
    recipe: Recipe | None = None
    exact: bool = False
    _rounding: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.precision == "fp8":
            recipe = self.recipe or CurrentScaling()
            margin, most_recent = 0, False
            if isinstance(recipe, DelayedScaling):
                margin, most_recent = recipe.margin, recipe.amax_compute_algo == "most_recent"
            rule = (margin, int(recipe.power_of_two_scales), int(most_recent))
            rounding = _FORMAT_CODES[recipe.fp8_format.value] + rule
        else:
            rounding = (*_FORMAT_CODES[self.precision], 0, 0, 0)
        object.__setattr__(self, "_rounding", rounding)

    def with_exact(self, exact: bool) -> "Numerics":
        return self if exact == self.exact else Numerics(self.precision, self.recipe, exact)

    def settings(self, records: bool) -> Settings:
        """With ``records``, passes note their amax values in the layer's history."""
        exact = self.exact or thread_state.exact or ALWAYS_EXACT
        return (*self._rounding, 1 if exact else 0, 1 if records else 0)


def forward_dtype(settings: Settings) -> torch.dtype:
    return DTYPES[settings[0]]


def with_records(settings: Settings, records: bool) -> Settings:
    return (*settings[:-1], 1 if records else 0)


def with_thread_exact(settings: Settings) -> Settings:
    """A compiled graph or a backward pass may run under `exact` though it was not built there."""
    if not thread_state.exact:
        return settings
    return (*settings[:_EXACT], 1, *settings[_EXACT + 1 :])


BF16 = Numerics("bf16")
FP16 = Numerics("fp16")
_FP8 = {member: Numerics("fp8", CurrentScaling(fp8_format=member)) for member in Format}


def fp8_numerics(fp8_format: str) -> Numerics:
    return _FP8[parse_format(fp8_format)]
