"""fp8 recipes: plain data that says which formats to use and how to choose their scales."""

import enum
from dataclasses import dataclass
from typing import Any

MAX_HISTORY_LENGTH = 1 << 20
MAX_MARGIN = 30


class Format(enum.Enum):
    """The fp8 formats of a layer. HYBRID is E4M3 forward and E5M2 for gradients."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"
    HYBRID = "hybrid"


def parse_format(value: object, argument: str = "fp8_format") -> Format:
    if isinstance(value, Format):
        return value
    for member in Format:
        if isinstance(value, str) and value.lower() == member.value:
            return member
    raise ValueError(f"{argument} must be a Format, 'e4m3', 'e5m2' or 'hybrid', got {value!r}")


def _check_integer(argument: str, value: Any, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{argument} must be an integer, got {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{argument} must be from {lowest} to {highest}, got {value}")


def _check_flag(argument: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} must be True or False, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all fp8 recipes share."""

    fp8_format: Format = Format.HYBRID
    power_of_two_scales: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "fp8_format", parse_format(self.fp8_format))
        _check_flag("power_of_two_scales", self.power_of_two_scales)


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
        _check_integer("margin", self.margin, 0, MAX_MARGIN)
        _check_integer("amax_history_len", self.amax_history_len, 1, MAX_HISTORY_LENGTH)
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo must be 'max' or 'most_recent', got {self.amax_compute_algo!r}"
            )
