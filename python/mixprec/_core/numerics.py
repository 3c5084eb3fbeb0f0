"""How a layer rounds, and the integers that tell the kernels so."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from mixprec._core.recipes import (
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    Format,
    Recipe,
    parse_format,
)
from mixprec._core.state import thread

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

# The fields of the kernels' settings. Formats are indices into DTYPES.
FORWARD_FORMAT, GRADIENT_FORMAT, _MARGIN, POWER_OF_TWO, _MOST_RECENT = range(5)
BF16_WEIGHT_GRADIENT, EXACT, _RECORDS = range(5, 8)
Settings = Sequence[int]


@dataclass(frozen=True)
class Numerics:
    precision: str
    recipe: Recipe | None = None
    _rounding: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.precision == "fp8":
            recipe = self.recipe or CurrentScaling()
            margin, most_recent = 0, False
            if isinstance(recipe, DelayedScaling):
                margin, most_recent = recipe.margin, recipe.amax_compute_algo == "most_recent"
            rule = (margin, int(recipe.power_of_two_scales), int(most_recent))
            formats = _FORMAT_CODES[recipe.fp8_format.value]
            rounding = (*formats, *rule, int(recipe.bf16_weight_gradient))
        else:
            rounding = (*_FORMAT_CODES[self.precision], 0, 0, 0, 0)
        object.__setattr__(self, "_rounding", rounding)

    @property
    def operand_dtypes(self) -> tuple[torch.dtype, ...]:
        return DTYPES if self.precision == "fp8" else FLOAT_DTYPES

    def settings(self, records: bool) -> Settings:
        """With ``records``, passes note their amax values in the layer's history."""
        exact = thread.state.exact
        return (*self._rounding, 1 if exact else 0, 1 if records else 0)


def copy_dtype(settings: Settings) -> torch.dtype:
    """What the input is kept in for the weight's gradient."""
    return torch.bfloat16 if settings[BF16_WEIGHT_GRADIENT] else DTYPES[settings[FORWARD_FORMAT]]


def with_records(settings: Settings, records: bool) -> Settings:
    return (*settings[:_RECORDS], 1 if records else 0)


def with_thread_exact(settings: Settings, backward: bool = False) -> Settings:
    """A compiled graph or a backward pass may run under `exact` though it was not built there."""
    if not (thread.state.exact_in_backward if backward else thread.state.exact):
        return settings
    return (*settings[:EXACT], 1, *settings[EXACT + 1 :])


BF16 = Numerics("bf16")
FP16 = Numerics("fp16")
_FP8 = {member: Numerics("fp8", CurrentScaling(fp8_format=member)) for member in Format}


def fp8_numerics(fp8_format: str) -> Numerics:
    return _FP8[parse_format(fp8_format)]


Precision = str | torch.dtype

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
    torch.int8: "int8",
}


def parse_numerics(precision: Precision, recipe: Recipe | None) -> Numerics:
    name = _DTYPE_NAMES.get(precision) if isinstance(precision, torch.dtype) else precision
    if name == "int8":
        raise ValueError(
            "precision 'int8' needs frozen, quantized weights: call mixprec.quantize(model, "
            "'int8'), or use 'bf16', 'fp16' or 'fp8' for a trainable layer or a region"
        )
    if name not in ("bf16", "fp16", "fp8"):
        raise ValueError(
            f"precision must be 'bf16', 'fp16', 'fp8' or a matching torch dtype, got {precision!r}"
        )
    if not isinstance(recipe, (CurrentScaling, DelayedScaling, BlockScaling, type(None))):
        raise TypeError(
            "recipe must be a CurrentScaling, DelayedScaling or BlockScaling object, "
            f"got {recipe!r}"
        )
    if name != "fp8":
        if recipe is not None:
            raise ValueError(f"recipe applies only to precision 'fp8', got {precision!r}")
        return Numerics(name)

    wants_e5m2 = precision == torch.float8_e5m2
    if recipe is None:
        recipe = CurrentScaling(fp8_format=Format.E5M2 if wants_e5m2 else Format.HYBRID)
    elif isinstance(precision, torch.dtype) and wants_e5m2 != (recipe.fp8_format is Format.E5M2):
        raise ValueError(f"precision {precision} contradicts the recipe's {recipe.fp8_format}")
    return Numerics(name, recipe)
