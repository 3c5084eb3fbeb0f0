"""IPEX's recipe and ``fp8_autocast``."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch

import mixprec
from mixprec._autocast import autocast_for_layers
from mixprec._core.recipes import Recipe


class _Maxima(NamedTuple):
    max_fwd: int
    max_bwd: int


class Format(enum.Enum):
    """The fp8 formats, each with its largest forward and backward value."""

    E4M3 = _Maxima(448, 448)
    E5M2 = _Maxima(57344, 57344)
    HYBRID = _Maxima(448, 57344)


@dataclass
class DelayedScaling:
    """``mixprec.DelayedScaling`` with power-of-two scales. As in IPEX, ``interval`` is unused."""

    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"


def fp8_autocast(
    enabled: bool = False,
    calibrating: bool = False,
    fp8_recipe: DelayedScaling | Recipe | None = None,
    device: torch.device | str = "cpu",
) -> mixprec.autocast:
    """A region in which prepared layers run in fp8, or record amax values if ``calibrating``."""
    check_device(device)
    recipe = _translate(DelayedScaling() if fp8_recipe is None else fp8_recipe)
    return autocast_for_layers("fp8", enabled, recipe, calibrating=calibrating)


def check_device(device: torch.device | str) -> None:
    if str(device).partition(":")[0] != "cpu":
        raise ValueError(f"device must be 'cpu', got {device!r}")


def _translate(recipe: DelayedScaling | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, DelayedScaling):
        raise TypeError(f"fp8_recipe must be a DelayedScaling object or None, got {recipe!r}")
    fp8_format = recipe.fp8_format
    return mixprec.DelayedScaling(
        fp8_format=mixprec.Format[fp8_format.name]
        if isinstance(fp8_format, Format)
        else fp8_format,
        power_of_two_scales=True,
        margin=recipe.margin,
        amax_history_len=recipe.amax_history_len,
        amax_compute_algo=recipe.amax_compute_algo,
    )
