"""How a layer rounds, and the integers that tell the kernels so."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mixprec._core.recipes import (
    AnyRecipe,
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    Format,
    Int8Recipe,
    parse_format,
)
from mixprec._core.state import thread
from mixprec._torch.dynamo import cached_constant

# In the order of mp_dtype, in the C header.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = DTYPES[:3]
FP8_DTYPES = DTYPES[3:]
DTYPES_16_BIT = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The indices into DTYPES of the forward format and the gradient format.
_FORMAT_CODES = {
    "bf16": (1, 1),
    "fp16": (2, 2),
    "int8": (1, 1),  # for all products but those of `Int8LinearKernels`
    Format.E4M3.value: (3, 3),
    Format.E5M2.value: (4, 4),
    Format.HYBRID.value: (3, 4),
}


class KernelSettings(NamedTuple):
    """The eight integers that the extension and the operators take. Saved graphs hold them."""

    # Indices into DTYPES.
    forward_format: int
    gradient_format: int
    # How an fp8 scale follows from an amax, or from a history of them.
    margin: int = 0
    power_of_two: int = 0
    most_recent: int = 0
    bf16_weight_gradient: int = 0
    exact: int = 0
    notes_amax: int = 0  # whether the call adds its amax values to the history

    def copy_dtype(self) -> torch.dtype:
        """What the input is kept in for the weight's gradient."""
        return torch.bfloat16 if self.bf16_weight_gradient else DTYPES[self.forward_format]

    def with_notes(self, notes_amax: bool) -> "KernelSettings":
        return self._replace(notes_amax=int(notes_amax)) if self.notes_amax != notes_amax else self


@dataclass(frozen=True)
class Numerics:
    """A precision, and for fp8 and int8 its recipe."""

    precision: str
    recipe: AnyRecipe | None = None
    # By `exact` and `notes_amax`. Building one in each call would slow a small layer.
    _settings: list[list[KernelSettings]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        recipe = self.recipe or CurrentScaling()
        if self.precision == "fp8" and not isinstance(recipe, Int8Recipe):
            margin, most_recent = 0, False
            if isinstance(recipe, DelayedScaling):
                margin, most_recent = recipe.margin, recipe.amax_compute_algo == "most_recent"
            rule = (margin, int(recipe.power_of_two_scales), int(most_recent))
            formats = _FORMAT_CODES[recipe.fp8_format.value]
            rounding = (*formats, *rule, int(recipe.bf16_weight_gradient))
        else:
            rounding = (*_FORMAT_CODES[self.precision], 0, 0, 0, 0)
        table = [[KernelSettings(*rounding, exact, notes) for notes in (0, 1)] for exact in (0, 1)]
        object.__setattr__(self, "_settings", table)

    def __getstate__(self) -> dict[str, Any]:
        return {"precision": self.precision, "recipe": self.recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Numerics.__init__(self, state["precision"], state["recipe"])

    @property
    def operand_dtypes(self) -> tuple[torch.dtype, ...]:
        return DTYPES if self.precision == "fp8" else FLOAT_DTYPES

    def settings(self, notes_amax: bool = False) -> KernelSettings:
        # Dynamo in torch 2.9 takes no bool as an index.
        return self._settings[1 if thread.state.exact else 0][1 if notes_amax else 0]


def with_thread_exact(settings: KernelSettings, backward: bool = False) -> KernelSettings:
    """A compiled graph or a backward pass may run under `exact` though it was not built there."""
    if not (thread.state.exact_in_backward if backward else thread.state.exact):
        return settings
    return settings._replace(exact=1)


BF16 = Numerics("bf16")
FP16 = Numerics("fp16")


@cached_constant
def fp8_numerics(fp8_format: str) -> Numerics:
    return Numerics("fp8", CurrentScaling(fp8_format=parse_format(fp8_format)))


@cached_constant
def delayed_numerics(fp8_format: str, margin: int, amax_compute_algo: str) -> Numerics:
    """For a call that brings its own history, so the recipe's length does not count."""
    formats = parse_format(fp8_format)
    recipe = DelayedScaling(fp8_format=formats, margin=margin, amax_compute_algo=amax_compute_algo)
    return Numerics("fp8", recipe)


Precision = str | torch.dtype

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
    torch.int8: "int8",
}


def parse_numerics(precision: Precision, recipe: AnyRecipe | None) -> Numerics:
    name = _DTYPE_NAMES.get(precision) if isinstance(precision, torch.dtype) else precision
    if name not in ("bf16", "fp16", "fp8", "int8"):
        raise ValueError(
            "precision must be 'bf16', 'fp16', 'fp8', 'int8' or a matching torch dtype, "
            f"got {precision!r}"
        )
    if name == "int8" or isinstance(recipe, Int8Recipe):
        if name != "int8" or not isinstance(recipe, (Int8Recipe, type(None))):
            raise ValueError(
                f"precision 'int8' and Int8Recipe go only with each other, "
                f"got {precision!r} and {recipe!r}"
            )
        return Numerics(name, recipe or Int8Recipe())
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
