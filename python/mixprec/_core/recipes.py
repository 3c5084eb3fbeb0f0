"""Recipes: plain data that says which formats to use and how to choose their scales."""

import enum
from dataclasses import dataclass
from typing import Any

from mixprec._core.checks import check_flag, check_integer

MAX_HISTORY_LENGTH = 1 << 20
MAX_MARGIN = 30
MAX_BLOCK_SIZE = 1 << 16


class Format(enum.Enum):
    """The fp8 formats of a layer. HYBRID is E4M3 forward and E5M2 for gradients."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"
    HYBRID = "hybrid"


def parse_format(value: object) -> Format:
    if isinstance(value, Format):
        return value
    for member in Format:
        if isinstance(value, str) and value.lower() == member.value:
            return member
    raise ValueError(f"fp8_format must be a Format, 'e4m3', 'e5m2' or 'hybrid', got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all fp8 recipes share.

    With ``bf16_weight_gradient``, the weight's gradient is computed from bf16 operands, and
    the input is kept in bf16 for it.
    """

    fp8_format: Format = Format.HYBRID
    power_of_two_scales: bool = False
    bf16_weight_gradient: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "fp8_format", parse_format(self.fp8_format))
        check_flag("power_of_two_scales", self.power_of_two_scales)
        check_flag("bf16_weight_gradient", self.bf16_weight_gradient)


@dataclass(frozen=True, kw_only=True)
class CurrentScaling(Recipe):
    """One scale per tensor, from the tensor's own amax. It has no state."""


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from the amax values of earlier steps.

    The scale is ``amax * 2**margin / format maximum``, where amax is the largest
    (``"max"``) or the newest (``"most_recent"``) of the last ``amax_history_len`` steps.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("margin", self.margin, 0, MAX_MARGIN)
        check_integer("amax_history_len", self.amax_history_len, 1, MAX_HISTORY_LENGTH)
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo must be 'max' or 'most_recent', got {self.amax_compute_algo!r}"
            )


@dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """One scale for each ``block_size`` values along the summed dimension. It has no state.

    The defaults are DeepSeek-V3's blocks: 1 x 128 for activations and gradients, and 128 x 128
    for weights. ``block_size=None`` gives each whole row one scale. Only Linear layers use
    blocks; other products get one scale per tensor.
    """

    fp8_format: Format = Format.E4M3
    power_of_two_scales: bool = True
    block_size: int | None = 128
    square_weight_blocks: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("square_weight_blocks", self.square_weight_blocks)
        if self.block_size is not None:
            check_integer("block_size", self.block_size, 32, MAX_BLOCK_SIZE)
            if self.block_size % 32:
                raise ValueError(f"block_size must be a multiple of 32, got {self.block_size}")

    @classmethod
    def rowwise(cls, **options: Any) -> "BlockScaling":
        """One scale for each row of each operand."""
        return cls(block_size=None, square_weight_blocks=False, **options)

    @classmethod
    def mxfp8(cls, **options: Any) -> "BlockScaling":
        """MXFP8: each 32 values share a power-of-two scale, in weights too."""
        return cls(block_size=32, square_weight_blocks=False, power_of_two_scales=True, **options)


@dataclass(frozen=True, kw_only=True)
class Int8Recipe:
    """Which of a Linear layer's three products stay in bf16 when it trains in int8."""

    bf16_forward: bool = False
    bf16_input_gradient: bool = False
    bf16_weight_gradient: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_flag(name, value)


AnyRecipe = Recipe | Int8Recipe
